"""Write the tutorial's log, and a request that is not in it. Sentence patterns stand in for users and their agent."""

import json
import random
from pathlib import Path

SYSTEM = (
    "You are the voice assistant of a smart home. Turn each request into exactly one tool call, and say nothing else. "
    "Use the room and the city as the user says them. Give a timer's length in minutes. Never ask a question back: "
    "choose the likeliest meaning."
)
TOOLS = {
    "light": ("Switch a room's light.", {"room": "string", "on": "boolean"}),
    "timer": ("Start a countdown.", {"minutes": "integer"}),
    "weather": ("Get a city's forecast.", {"city": "string"}),
}
ROOMS = ["kitchen", "bedroom", "hall", "garage", "attic", "office", "bathroom", "cellar", "porch", "nursery", "study"]
ROOMS += ["garden"]
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Berlin", "Madrid", "Dublin", "Rome", "Vienna", "Boston", "Sydney"]
CITIES += ["Delhi", "Lagos", "Seoul", "Athens", "Prague", "Denver", "Toronto", "Nairobi", "Lisbon", "Warsaw", "Manila"]
CITIES += ["Chicago", "Geneva"]
LIGHTS = ["Turn {on} the {room} light", "Switch the {room} lamp {on}", "Lights {on} in the {room}"]
LIGHTS += ["{room} lights {on}", "I want the light {on} in the {room}"]
TIMERS = ["Set a timer for {} minutes", "Wake me in {} minutes", "Count down {} minutes", "Start a {} minute timer"]
WEATHER = ["What's the weather in {}?", "Will it rain in {}?", "How cold is {} today?", "Forecast for {}, please"]
EACH = 100


def schema(name):
    description, types = TOOLS[name]
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def request_for(text):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    return {"messages": messages, "tools": list(map(schema, TOOLS))}


def logged(number, text, name, arguments):
    call = {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    return {
        "request": request_for(text),
        "response": {"choices": [{"message": reply, "finish_reason": "tool_calls"}]},
    }


def main():
    lights = [
        (pattern.format(room=room, on=on), "light", {"room": room, "on": on == "on"})
        for pattern in LIGHTS
        for room in ROOMS
        for on in ("on", "off")
    ]
    timers = [(pattern.format(count), "timer", {"minutes": count}) for pattern in TIMERS for count in range(2, 61)]
    forecasts = [(pattern.format(city), "weather", {"city": city}) for pattern in WEATHER for city in CITIES]
    draw = random.Random(0)
    requests = [request for kind in (lights, timers, forecasts) for request in draw.sample(kind, EACH)]
    draw.shuffle(requests)
    lines = (json.dumps(logged(number, *request), separators=(",", ":")) for number, request in enumerate(requests))
    Path(__file__).with_name("home_log.jsonl").write_text("\n".join(lines) + "\n")
    new = {"model": "home", **request_for("Will it rain in Helsinki?")}
    Path(__file__).with_name("home_request.json").write_text(json.dumps(new, indent=2) + "\n")


if __name__ == "__main__":
    main()
