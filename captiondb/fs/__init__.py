"""Files and folders on a disk, at a URL or in a zip."""
