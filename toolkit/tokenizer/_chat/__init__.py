"""Labelling a chat with any template, without knowing the template's name or how its tokens are spelt.

A template is a program, so it is run and observed:

1. `probes` renders a few tiny chats, once for each template, to learn what starts and ends an assistant's turn.
2. `messages` converts the formats that datasets use into the one that the template takes.
3. `marks` renders the chat again with a marker around each message's text, which shows where each one went. Whatever a
   message quotes lies between its markers, and so cannot be mistaken for the template's own text.
4. `turns` finds each assistant turn between the messages around it.
5. `dropped` finds whatever the user gave that is not in the rendered text, and `report` words the warnings.
6. `tokens` tokenizes the text once, and maps the turns onto the ids.

A turn that cannot be located for certain is an error.
"""
