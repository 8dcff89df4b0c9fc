"""Image sources: a folder with one subfolder of images a class."""
