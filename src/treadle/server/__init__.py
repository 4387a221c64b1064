"""Wire formats. Each translates to one internal request and from one event stream."""
