"""The image processors of transformers, on the compiled path where that gives what they give.

To add a family, describe it as a `Family` in a file of its own, and name it in `processor.py`. It
is used only where probe pictures show that it agrees with the processor, which is otherwise called.
"""

from captiondb.pipeline.processors.processor import ImageProcessor

__all__ = ["ImageProcessor"]
