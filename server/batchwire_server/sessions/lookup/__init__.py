"""Looking at an epoch from outside: the settings that it was read with, and the steps that hold a sample."""
