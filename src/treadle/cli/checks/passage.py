"""A text that was written for this check. The limits in `perplexity.py` hold only for this one."""

OPENING = (
    "The ferry to the island leaves twice a day, once in the morning and once in the late "
    "afternoon. In winter there are seldom more than a dozen people on board, and most of them "
    "know each other by name. They sit in the warm cabin with their bags at their feet and talk "
    "about the weather, the price of fuel and the state of the roads."
)
PASSAGE = f"""{OPENING}

My grandmother made the crossing every week for more than thirty years. She was a nurse, and there \
was no doctor on the island, so she did most of the things that a doctor would have done. She \
listened to the chests of old men, weighed the new babies and told the fishermen to stop smoking. \
When the sea was too rough for the boat to go back, she spent the night in a small room above the \
post office and went home the next day.

I once asked her whether she had ever been afraid. She thought about it for a long time before she \
answered. There had been one night, she said, when the engine failed in the middle of a storm and \
the lights went out. Nobody said a word. Then a little girl began to sing, and one by one the \
others joined in, until the captain came down the stairs to tell them that help was on the way.

There is a plan to build a bridge now, and the young people are in favor of it. It would make life \
easier in many ways, but I am not sure that it would make it better."""
