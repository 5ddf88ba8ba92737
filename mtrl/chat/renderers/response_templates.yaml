# Response templates, in transformers' format, for what TRL's do not read. A model gets whichever
# reads back most of what its chat template writes.

.call: &call {type: function, function: {name: "{name}", arguments: "{content}"}}
.think: &think {open: "<think>", close: "</think>"}

# TRL's raises on a call that is not JSON, and a server then fails the request. Here it stays text.
Hermes, as in Qwen and Granite 4:
  start_anchor: "<|im_start|>assistant\n"
  fields:
    reasoning_content: *think
    content: {close: "<|im_end|>", repeats: true, join: ""}
    tool_calls:
      open_pattern: >-
        (?x) <tool_call> (?= \s* \{ \s*
          (?: "name" \s*:\s* (?&text) \s*,\s* "arguments" \s*: (?&value)
            | "arguments" \s*: (?&value) ,\s* "name" \s*:\s* (?&text) \s* )
        \} \s* </tool_call> )
        (?(DEFINE)
          (?P<text> " (?: [^"\\\x00-\x1f] | \\["\\/bfnrt] | \\u[0-9a-fA-F]{4} )*+ " )
          (?P<member> \s* (?&text) \s*: (?&value) )
          (?P<value> \s* (?> (?&text) | true | false | null
            | -? (?:0|[1-9][0-9]*) (?:\.[0-9]+)? (?:[eE][-+]?[0-9]+)?
            | \[ (?: (?&value) (?:,(?&value))* | \s* ) \]
            | \{ (?: (?&member) (?:,(?&member))* | \s* ) \} ) \s* ) )
      close_pattern: '</tool_call>\s*'
      repeats: true
      content: json
      transform: {type: function, function: "{content}"}

# TRL's takes the recipient only before the channel. The model mostly writes it after.
gpt-oss:
  start_anchor: "<|start|>assistant"
  fields:
    reasoning_content: {open: "<|channel|>analysis<|message|>", close: "<|end|>"}
    content: {open: "<|channel|>final<|message|>", close: ["<|return|>", "<|end|>"]}
    tool_calls:
      open_pattern: '(?:<\|channel\|>\w+ )?to=functions\.(?P<name>[^\s<]+)(?:\s|<\|channel\|>|<\|constrain\|>|\w)*<\|message\|>'
      close: "<|call|>"
      repeats: true
      content: json
      transform: *call

# TRL's strips every value, and so the indentation of code.
Qwen3-Coder, Qwen3.5 and Nemotron 3:
  start_anchor: "<|im_start|>assistant\n"
  fields:
    reasoning_content: *think
    content: {close: "<|im_end|>"}
    tool_calls:
      open_pattern: '<tool_call>\s*<function=(?P<name>[^\n>]+)>'
      close_pattern: '</tool_call>\s*'
      repeats: true
      content: xml-inline
      content_args: {tag_pattern: '<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>'}
      transform: *call

# TRL's takes prose such as "so, f(x)" for a call.
LFM2:
  start_anchor: "<|im_start|>assistant\n"
  fields:
    reasoning_content: *think
    content: {close: "<|im_end|>"}
    tool_calls:
      open: "<|tool_call_start|>"
      close: "<|tool_call_end|>"
      content: python-call-list
      transform_each: true
      transform: {type: function, function: {name: "{name}", arguments: "{arguments}"}}

DeepSeek V4:
  start_anchor: "<｜Assistant｜>"
  fields:
    reasoning_content: *think
    content: {close: "<｜end▁of▁sentence｜>"}
    tool_calls:
      open_pattern: '(?:<｜DSML｜[ \w]*calls>\s*)?<｜DSML｜ ?invoke name="(?P<name>[^"]+)">'
      close_pattern: '</｜DSML｜ ?invoke>\s*(?:</｜DSML｜[ \w]*calls>)?'
      repeats: true
      content: xml-inline
      content_args:
        tag_pattern: '<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="\w+">(?P<value>.*?)</｜DSML｜ ?parameter>'
      transform: *call

Inkling:
  start_anchor: "<|message_model|>"
  fields:
    reasoning_content: {open: "<|content_thinking|>", close: "<|end_message|>"}
    content: {open: "<|content_text|>", close: "<|end_message|>"}
    tool_calls:
      open: "<|content_invoke_tool_json|>"
      close: "<|end_message|>"
      repeats: true
      content: json
      transform: {type: function, function: {name: "{content.name}", arguments: "{content.args}"}}

Mistral:
  start_anchor: ["[/INST]", "[/TOOL_RESULTS]"]
  fields:
    reasoning_content: {open: "[THINK]", close: "[/THINK]"}
    content: {close: "</s>"}
    tool_calls:
      open_pattern: '\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]'
      close_pattern: '(?<=\})(?:(?=\[TOOL_CALLS\])|<[^<>\s"]+>\Z)'
      repeats: true
      content: json
      transform: *call

Muse:
  start_anchor: "<|start|>assistant"
  fields:
    reasoning_content: {open: "to=self<|message|>", close: "<|eom|>"}
    content: {open: "to=user<|message|>", close: ["<|eot|>", "<|eom|>"]}
    tool_calls:
      open_pattern: '<atem:invoke name="(?P<name>[^"]+)">'
      close: "</atem:invoke>"
      repeats: true
      content: xml-inline
      content_args: {tag_pattern: '<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>'}
      transform: *call

OLMo 3:
  start_anchor: "<|im_start|>assistant\n"
  fields:
    content: {close: ["<|im_end|>", "<|endoftext|>"]}
    tool_calls:
      open_pattern: '(?:<function_calls>\s*|(?<=\))\n(?=.*</function_calls>))(?P<name>[\w.-]+)\('
      close_pattern: '\)(?:\s*</function_calls>(?:<[^<>\s"]+>\Z)?|(?=\n[\w.-]+\())'
      repeats: true
      content: xml-inline
      content_args:
        tag_pattern: '(?P<key>\w+)=(?P<value>(?P<json>"(?:\\.|[^"\\])*"|[\[{](?:(?&json)|[\s,:])*[\]}]|[\w.+-]++))'
        value_parser: {name: json, args: {allow_non_json: true}}
      transform: *call
