"""Every finished rollout of a run, as Parquet files on disk or in S3. See `layout.py`."""
