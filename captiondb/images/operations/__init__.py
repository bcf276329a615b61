"""Changes to an image's pixels, made in place by a compiled `program`.

Each follows the operation of that name in torchvision and Pillow. The arithmetic is of integers or
plain IEEE floats, with no call to a maths library, so every CPU gives the same pixels.
"""
