"""What one request may ask for. Nesting is limited in `io.text`, and schemas in `generation.sampling`."""

MAX_BODY_BYTES = 8 << 20  # ten times a 128k-token prompt, as text or as ids
MAX_BODY_SECONDS = 60
MAX_TEXT_BYTES = 1 << 20  # of one text for an encoder, in UTF-8
MAX_SAMPLES = 128  # `n`
MAX_CHOICES = 1024  # prompts times `n`
MAX_RESPONSE_TOKENS = 1 << 20  # in all choices, with echoed ones and the likeliest ones of `logprobs`
MAX_MESSAGES = 4096  # and tool calls in them
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
MAX_INPUTS = 2048  # texts to embed, or documents to rerank
MAX_INPUT_TOKENS = 1 << 19  # in all of them
MAX_ENCODER_REQUESTS = 1024  # that wait or run
MAX_STORED_RESPONSES = 1024  # for `previous_response_id`; the least recently used go first
MAX_STORED_BYTES = 64 << 20
MAX_LOADED_ADAPTERS = 256
