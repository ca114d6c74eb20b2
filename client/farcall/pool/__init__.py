"""Devices on a Dask cluster. Only `pool.py` can be imported without Dask."""
