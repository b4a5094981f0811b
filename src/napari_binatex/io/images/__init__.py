"""Image files of every format, read into and written from one `ImageData`."""
