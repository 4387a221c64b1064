"""Small tasks for an agent, and their tools. A language model wrote them.

No fact that a tool returns can be guessed. The wording of `chat/templates/tool_prompt.py` was
chosen on `TUNING`; `HELD_OUT` shares no tool with it.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    kind: str
    tools: tuple[Callable[..., str], ...]
    question: str
    facts: tuple[str, ...]  # regular expressions, each to be found in the answer as whole words


def _look_up(key: str, table: dict[str, str]) -> str:
    found = (value for name, value in table.items() if name in key.lower())
    return next(found, f"Error: {key} was not found")


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    known = {"paris": "18 C and rain", "oslo": "4 C and fog", "lima": "23 C and sun"}
    return _look_up(city, known | {"cairo": "37 C and wind"})


def get_home_city(person: str) -> str:
    """Get the city where a person lives."""
    return _look_up(person, {"maria": "Oslo", "tom": "Cairo"})


def get_price(product: str) -> str:
    """Get the price of a product."""
    return _look_up(product, {"kettle": "$43", "lamp": "$67", "chair": "$129"})


def get_stock(product: str) -> str:
    """Get how many units of a product are in stock."""
    return _look_up(product, {"kettle": "14", "lamp": "52", "chair": "86"})


def get_order(order_id: str) -> str:
    """Get the product and the status of an order."""
    orders = {
        "a17": '{"product": "chair", "status": "shipped"}',
        "b52": '{"product": "lamp", "status": "cancelled"}',
    }
    return _look_up(order_id, orders)


def get_flight(flight_number: str) -> str:
    """Get the gate and the departure time of a flight."""
    flights = {
        "lh441": '{"gate": "C19", "departs": "14:35"}',
        "ba208": '{"gate": "A7", "departs": "09:50"}',
        "af663": '{"gate": "F31", "departs": "21:15"}',
    }
    return _look_up(flight_number, flights)


def read_file(path: str) -> str:
    """Read a text file."""
    files = {
        "config.ini": "[server]\nport = 7314\nworkers = 6",
        "todo.txt": "Buy saffron on the way home.",
        "version.txt": "3.18.2",
    }
    return _look_up(path, files)


def get_manager(employee: str) -> str:
    """Get the name of an employee's manager."""
    return _look_up(employee, {"alice": "Priya Nair", "bob": "Jonas Weber", "chen": "Rosa Diaz"})


def get_extension(employee: str) -> str:
    """Get an employee's phone extension."""
    staff = {"alice": "2201", "bob": "2958", "chen": "2640"}
    return _look_up(employee, staff | {"priya": "4417", "jonas": "4872", "rosa": "4093"})


def find_book(title: str) -> str:
    """Find the catalogue id of a book."""
    return _look_up(title, {"dune": "id: K481", "emma": "id: K905", "ulysses": "id: K266"})


def get_shelf(book_id: str) -> str:
    """Get the shelf of a book from its catalogue id."""
    return _look_up(book_id, {"k481": "shelf 73", "k905": "shelf 38", "k266": "shelf 59"})


def get_temperature(room: str) -> str:
    """Read the thermometer in a room."""
    return _look_up(room, {"kitchen": "24.6 C", "garage": "11.3 C", "attic": "29.8 C"})


def get_battery(device: str) -> str:
    """Get the battery level of a device."""
    return _look_up(device, {"doorbell": "41%", "vacuum": "87%"})


def book_repair(item: str) -> str:
    """Book a repair and get its ticket number."""
    return _look_up(item, {"dishwasher": "Booked, ticket 5531", "boiler": "Booked, ticket 9046"})


WEATHER = (get_weather,)
PEOPLE = (get_home_city, get_weather)
SHOP = (get_price, get_stock, get_order)
FLIGHTS = (get_flight,)
FILES = (read_file,)
OFFICE = (get_manager, get_extension)
LIBRARY = (find_book, get_shelf)
HOUSE = (get_temperature, get_battery, book_repair)

TUNING = [
    Task("one call", WEATHER, "What is the weather in Paris?", ("18", "rain")),
    Task("one call", WEATHER, "How warm is it in Lima right now?", ("23",)),
    Task("choice", SHOP, "How many kettles do we have left?", ("14",)),
    Task("choice", SHOP, "What is the status of order B52?", ("cancelled",)),
    Task("parallel", WEATHER, "What is the weather in Oslo and in Cairo?", ("4", "37")),
    Task("parallel", SHOP, "Give me the price and the stock of the lamp.", ("67", "52")),
    Task("chain", PEOPLE, "What is the weather where Maria lives?", ("fog",)),
    Task("chain", PEOPLE, "Find Tom's home city, then tell me the temperature there.", ("37",)),
    Task("chain", SHOP, "What is the price of the product in order A17?", ("129",)),
    Task("chain", SHOP, "Look up order B52, then check the stock of its product.", ("52",)),
    Task("no tool", WEATHER, "What is the capital of Italy?", ("Rome",)),
    Task("no tool", SHOP, "How many days are there in a week?", ("7|seven",)),
]

HELD_OUT = [
    Task("one call", FLIGHTS, "Which gate does flight LH441 leave from?", ("C19",)),
    Task("one call", FLIGHTS, "When does BA208 depart?", ("0?9:50",)),
    Task("one call", FILES, "Which port is set in config.ini?", ("7314",)),
    Task("one call", FILES, "What does todo.txt say I should buy?", ("saffron",)),
    Task("one call", FILES, "Read version.txt and tell me the version.", (r"3\.18\.2",)),
    Task("choice", HOUSE, "How cold is the garage?", (r"11\.3",)),
    Task("choice", HOUSE, "How much charge does the doorbell have?", ("41",)),
    Task("choice", HOUSE, "Get the dishwasher repaired and give me the ticket.", ("5531",)),
    Task("choice", OFFICE, "Who is Bob's manager?", ("Jonas",)),
    Task("choice", OFFICE, "What is Chen's extension?", ("2640",)),
    Task("parallel", FLIGHTS, "What are the gates of BA208 and AF663?", ("A7", "F31")),
    Task("parallel", HOUSE, "How warm are the kitchen and the attic?", (r"24\.6", r"29\.8")),
    Task("parallel", HOUSE, "Check the vacuum's battery and book a boiler repair.", ("87", "9046")),
    Task("parallel", OFFICE, "I need the extensions of Alice and Bob.", ("2201", "2958")),
    Task("chain", OFFICE, "What is the extension of Alice's manager?", ("4417",)),
    Task("chain", OFFICE, "Find Bob's manager, then get that person's extension.", ("4872",)),
    Task("chain", OFFICE, "I want to phone Chen's manager. What do I dial?", ("4093",)),
    Task("chain", LIBRARY, "Which shelf is Dune on?", ("73",)),
    Task("chain", LIBRARY, "Find the id of Emma, then tell me its shelf.", ("38",)),
    Task("chain", LIBRARY, "Where in the library is Ulysses shelved?", ("59",)),
    Task("no tool", FLIGHTS, "Which planet is the largest?", ("Jupiter",)),
    Task("no tool", FILES, "What is 6 times 7?", ("42",)),
    Task("no tool", LIBRARY, "Who wrote Hamlet?", ("Shakespeare",)),
    Task("no tool", HOUSE, "How do you say 'thank you' in French?", ("merci",)),
]
