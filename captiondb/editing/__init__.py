"""New datasets from old ones, new captions and fields, and deletion.

Images are copied as they are stored, and never decoded. A copy or an edit happens whole or not
at all, and a deletion that stops can be run again.
"""
