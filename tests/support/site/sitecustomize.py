"""For every Python that a test starts. Collecting garbage is 40% of the time that torch takes to import."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
