"""What every benchmark measures with: worker processes, memory and the peak of the cores."""
