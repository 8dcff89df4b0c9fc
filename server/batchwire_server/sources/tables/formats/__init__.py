"""The file formats, each read as a `Table`."""
