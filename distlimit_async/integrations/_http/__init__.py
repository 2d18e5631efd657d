"""The rules that all web integrations share. Nothing here imports a web library.

`server.Guard` admits incoming requests, and `client.Pacer` sends outgoing ones. Each library's
module only describes its requests to them. Both are written once, as coroutines; `runners` lets
blocking code run them without an event loop.

Three terms are used throughout. A *layer* is a middleware, decorator, dependency or throttle
class. An *exchange* is the state that all the layers of one request share. A *hold* is a permit
with slots, which is released when the response ends.
"""
