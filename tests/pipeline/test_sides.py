import json
import re

import pytest

from captiondb.pipeline.captions import swap_sides

# A word in brackets is a direction. The sentences are model-labelled.
SENTENCES = """
A dog sits right next to a bench.
A teddy bear left alone on the [right] side of the bed.
The cat on the [left] is right in front of the screen.
A man holds a racket in his [right] hand.
The girl's [left] foot is on the ball.
A sign says no [left] turn.
A bus is turning [right] at the lights.
A plane banks [left] over the sea.
A cow looks right at the camera.
A zebra looking [right].
An arrow pointing [left] on a pole.
From [left] to [right]: a fork, a plate and a knife.
Traffic moves [left] and [right] in the rain.
Ann, [left], and Bob ([right]) at the show
A [left]-handed batter swings.
A suitcase was left on the platform.
Luggage left unattended in a hall.
Someone left the fridge door open.
A toilet with the seat left up.
Only two slices of pizza left.
There is nothing left of the old barn.
What is left of a birthday cake.
The lamp is [left] of the sofa.
A plate of left over rice.
The train has just left the station.
Toys left behind after a party.
The tower to the [right] behind the trees
A boat in the upper [left] corner, and one at the bottom [right].
A kite right above the water.
Two roads meet at a right angle.
A skier lands right side up.
The photographer came at the right time.
The toast is done just right.
Everything is all right.
Cyclists have the right of way.
A player runs to [left] field.
[Left]: a bowl. [Right]: a cup.
The [right] wing of a plane.
Keep [left] at the fork.
A man [left], a dog [right]
The [left]most cup is [right]ward of the [right]hand plate.
Leftovers, an upright piano and a copyright sign.
The cup that is [left] of the plate.
All that is left of the cake.
A horse galloping [left] across a field.
A plane flying right over the beach.
The mayor, pictured [right] at the ceremony, and second [left] in the row.
The mayor is shown right next to her car.
A bird with it's [left] wing up.
Pizza left overnight, and a bus that already left.
A pizza right from the oven.
A right triangle on a blackboard.
A march for the right to vote.
A "Keep Right" sign on the [left] of the road.
The sign on the [right] says 'No left turn', and the dog's ear points [left].
The girls' bus turns [left] at the boys' school.
It's a \u201cLeft Lane Ends\u201d sign, on the [right].
A sign with 'Don't turn left' on it.
A 12" ruler to the [left] of a 6" one.
"A cat sits on the [left] of a dog."
"Keep left"
A '90s car on the [left] of the kids' toys.
""".strip().splitlines()
OTHER = {"left": "right", "right": "left", "Left": "Right", "Right": "Left"}


@pytest.mark.parametrize("sentence", SENTENCES)
def test_only_a_direction_is_swapped(sentence):
    expected = re.sub(r"\[(\w+)\]", lambda match: OTHER[match[1]], sentence)
    assert swap_sides(re.sub(r"[][]", "", sentence)) == expected


def test_cocos_directions_are_swapped_and_no_other_caption_changes(data):
    files = (data / "coco/annotations").glob("captions_*.json")
    captions = [
        one["caption"] for file in files for one in json.loads(file.read_text())["annotations"]
    ]
    changed = [swapped for text in captions if (swapped := swap_sides(text)) != text]
    assert len(captions) == 500 and len(changed) == 2
    assert "stares to the right" in "".join(changed) and "far left lane" in "".join(changed)
