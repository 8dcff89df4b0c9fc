"""Communication between the HTTP process and the workers. Both import it, so it imports neither torch nor user code."""
