"""A KV connector that keys its blocks by the tokens and the cache salt, as LMCache's does."""

from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class SaltedStore(ExampleConnector):
    salt = ""  # of the one request that is running

    def get_num_new_matched_tokens(self, request, *args):
        SaltedStore.salt = request.cache_salt or ""
        assert len(self.salt) <= 128 and not set(self.salt) & set("@/\\")
        return super().get_num_new_matched_tokens(request, *args)

    def _generate_foldername_debug(self, token_ids, mm_hashes, *args, **kwargs):
        return super()._generate_foldername_debug(token_ids, [*mm_hashes, self.salt], *args, **kwargs)
