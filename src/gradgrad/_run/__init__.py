"""Running a script that knows nothing of gradgrad. Importing this room does not import torch."""
