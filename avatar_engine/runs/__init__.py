"""Run folders on disk, and the settings of a run."""
