import litserve
import msgspec

from benchmarks.embeddings import servers
from examples.embeddings_server import Embed


class Api(litserve.LitAPI):
    def setup(self, device):
        self.model = servers.load_model()

    def decode_request(self, request):
        return msgspec.convert(request, Embed)

    def predict(self, requests):
        return servers.answer(self.model, requests)
