"""The chaos run: trainers read through a seeded series of faults, and every batch is compared with a clean one.

    python -m tests.support.chaos --faults 200 --seed 1

The seed fixes the faults, their victims and their byte offsets. Which batch each one meets, and which others it
overlaps, depends on timing. Where Ray is installed, a further server runs on it and has its actors killed.
"""
