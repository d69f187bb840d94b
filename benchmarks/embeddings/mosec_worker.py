import mosec
import msgspec

from benchmarks.embeddings import servers


class Worker(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.model = servers.load_model()

    def deserialize(self, data):
        return servers.parse(data)

    def serialize(self, data):
        return msgspec.json.encode(data)

    def forward(self, requests):
        return servers.answer(self.model, requests)
