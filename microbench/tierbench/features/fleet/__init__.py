"""`fleet`: runs a suite on the hosts of a Dask cluster. Dask only carries calls; this package schedules.

Jobs are not Dask tasks, because Dask would retry a task on any free worker, run it beside other tasks, and
could not stop it once begun. Each job is a separate process, which a Dask worker starts and then reports on
in short calls.
"""
