"""Chat data with all that a conversation may hold, and the records that it should give."""

import json

from tests.support import image_bytes, picture

IMAGE = {"type": "image"}
CALL = {"type": "function", "function": {"name": "zoom", "arguments": {"y": 2, "x": 1}}}
TOOLS = [{"type": "function", "function": {"name": "zoom", "description": "Look closer."}}]


def says(role, *parts, **others):
    content = [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]
    return {"role": role, "content": content, **others}


NO = says("assistant", "No")
CONVERSATIONS = {
    "a.jpg": [
        [
            says("system", "Be brief."),
            says("user", "Look."),
            says("user", "What is on the left?", IMAGE, name="ann"),
            says("assistant", tool_calls=[CALL]),
            says("tool", '{"seen": "a kite"}', name="zoom"),
            says("assistant", "A kite.", weight=1),
            says("user", "Thanks."),
        ],
        [says("user", IMAGE, "Red?"), NO, says("user", "Blue?"), NO],
    ],
    "b.jpg": [
        [says("user", IMAGE, "\u4f55?\n\t", IMAGE), says("assistant", "A <image> tag\u2028.")]
    ],
    "c.jpg": [[says("user", IMAGE, "Unanswered?")]],
}
CAPTIONS = {"a.jpg": ["A kite.", "No", "No"], "b.jpg": ["A <image> tag\u2028."], "c.jpg": []}
PICTURES = {name: image_bytes(picture(16, 24, n)) for n, name in enumerate(CONVERSATIONS)}


def write_chats(folder):
    """Returns the path of the rows. Those of one picture lie apart."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in PICTURES.items():
        (folder / name).write_bytes(data)
    rows = [{"image": name, "messages": own[0]} for name, own in CONVERSATIONS.items()]
    rows[0]["tools"] = TOOLS
    rows.append({"image": "a.jpg", "messages": CONVERSATIONS["a.jpg"][1]})
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "chats.jsonl"


def conversations_in(reader):
    return {record.image_id: record.conversations for record in reader.records()}
