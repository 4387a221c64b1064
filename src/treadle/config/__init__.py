"""Arguments, model facts and the capacity plan."""
