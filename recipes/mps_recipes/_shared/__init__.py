"""What all recipes share: a run and its results folder, checkpoints, tables, users' text and the limits."""
