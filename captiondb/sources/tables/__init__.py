"""From rows to records, for every format that is a table at heart.

`dialect` cuts text into cells, `columns` chooses the image, caption and id columns, `fields` reads
one cell, and `records` joins the rows of one image. A caption's text is kept as written, and a
column that cannot be told is refused with the flag that names it.
"""
