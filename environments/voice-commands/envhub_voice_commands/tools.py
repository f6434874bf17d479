"""The seven intents as tools, whose parameters are their slots."""

import envhub

_INTENTS = {
    "AddToPlaylist": ("Add music to a playlist.", "artist entity_name music_item playlist playlist_owner"),
    "BookRestaurant": (
        "Book a table.",
        "city country cuisine facility party_size_description party_size_number poi restaurant_name restaurant_type "
        "served_dish sort spatial_relation state timeRange",
    ),
    "GetWeather": (
        "Get a weather forecast.",
        "city condition_description condition_temperature country current_location geographic_poi spatial_relation "
        "state timeRange",
    ),
    "PlayMusic": ("Play music.", "album artist genre music_item playlist service sort track year"),
    "RateBook": (
        "Give a book a rating.",
        "best_rating object_name object_part_of_series_type object_select object_type rating_unit rating_value",
    ),
    "SearchCreativeWork": ("Find a work, such as a novel, a show or a game.", "object_name object_type"),
    "SearchScreeningEvent": (
        "Find when and where films are shown.",
        "location_name movie_name movie_type object_location_type object_type spatial_relation timeRange",
    ),
}

TOOLS = tuple(
    envhub.ToolSchema(
        name=name,
        description=description,
        parameters={"type": "object", "properties": {slot: {"type": "string"} for slot in slots.split()}},
    )
    for name, (description, slots) in _INTENTS.items()
)
