from localray.data.methods.base import DatasetBase


class RelationalMethods(DatasetBase):
    pass
