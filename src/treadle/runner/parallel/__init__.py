"""One model on several ranks. A single rank imports none of this."""
