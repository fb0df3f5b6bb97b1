"""Files on a disk, at a URI or in a file system of the user's, for Data, Tune and Train."""
