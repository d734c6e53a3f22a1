//! From the messages of the `.proto` file to a [`Request`].

use serde::de::DeserializeOwned;
use tandem_proto::inference as proto;

use crate::{
    Chat, Error, Message, Prompt, Reasoning, Request, Role, SamplingOptions, Tool, ToolCall, ToolChoice,
};

pub fn generate(request: proto::GenerateRequest) -> Result<Request, Error> {
    let prompt = match request.prompt.ok_or_else(|| Error::invalid("prompt", "is required"))? {
        proto::generate_request::Prompt::Text(text) => Prompt::Text(text),
        proto::generate_request::Prompt::Tokens(tokens) => Prompt::Tokens(tokens.ids),
    };
    with_options(prompt, request.options)
}

pub fn tokenize(request: proto::TokenizeRequest) -> Result<Prompt, Error> {
    match request.prompt.ok_or_else(|| Error::invalid("prompt", "is required"))? {
        proto::tokenize_request::Prompt::Text(text) => Ok(Prompt::Text(text)),
        proto::tokenize_request::Prompt::Chat(request) => Ok(chat(*request)?.prompt),
    }
}

pub fn chat(request: proto::ChatRequest) -> Result<Request, Error> {
    let tool_choice = match (known("tool_choice", request.tool_choice)?, given(request.required_tool)) {
        (proto::ToolChoice::None, Some(_)) => {
            return Err(Error::invalid("required_tool", "contradicts tool_choice"));
        }
        (_, Some(name)) => ToolChoice::Named(name),
        (proto::ToolChoice::Auto, None) => ToolChoice::Auto,
        (proto::ToolChoice::None, None) => ToolChoice::None,
        (proto::ToolChoice::Required, None) => ToolChoice::Required,
    };
    let chat = Chat {
        messages: request.messages.into_iter().map(message).collect::<Result<_, _>>()?,
        prefill: String::new(),
        tools: request.tools.into_iter().map(tool).collect::<Result<_, _>>()?,
        tool_choice,
        single_call: request.single_call,
        reasoning: Reasoning {
            enabled: request.reasoning,
            effort: None,
            budget: size(request.reasoning_budget),
        },
        variables: json("template_variables", request.template_variables)?.unwrap_or_default(),
    };
    with_options(Prompt::Chat(chat), request.options)
}

fn with_options(prompt: Prompt, options: Option<proto::Options>) -> Result<Request, Error> {
    let options = options.unwrap_or_default();
    Ok(Request {
        prompt,
        sampling: SamplingOptions {
            temperature: options.temperature,
            top_k: options.top_k,
            top_p: options.top_p,
            min_p: options.min_p,
            seed: options.seed,
            frequency_penalty: options.frequency_penalty,
            presence_penalty: options.presence_penalty,
            logit_bias: options.logit_bias.into_iter().collect(),
        },
        stop: options.stop,
        max_tokens: size(options.max_tokens),
        schema: json("json_schema", options.json_schema)?,
        logprobs: size(options.logprobs),
        score_prompt: options.score_prompt,
    })
}

fn message(message: proto::Message) -> Result<Message, Error> {
    let role = match known("messages.role", message.role)? {
        proto::Role::User => Role::User,
        proto::Role::System => Role::System,
        proto::Role::Assistant => Role::Assistant,
        proto::Role::Tool => Role::Tool,
    };
    let call = |proto::ToolCall { id, name, arguments }| ToolCall { id, name, arguments };
    Ok(Message {
        reasoning: given(message.reasoning),
        calls: message.calls.into_iter().map(call).collect(),
        call_id: given(message.call_id),
        ..Message::new(role, message.content)
    })
}

fn tool(proto::Tool { name, description, parameters, strict }: proto::Tool) -> Result<Tool, Error> {
    Ok(Tool {
        name,
        description: given(description),
        parameters: json("tools.parameters", parameters)?,
        strict,
    })
}

fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn size(count: Option<u32>) -> Option<usize> {
    count.map(|count| count as usize)
}

fn json<T: DeserializeOwned>(name: &str, text: String) -> Result<Option<T>, Error> {
    let parsed = given(text).map(|text| serde_json::from_str(&text)).transpose();
    parsed.map_err(|cause| Error::invalid(name, format!("is not a JSON object: {cause}")))
}

fn known<T: TryFrom<i32>>(name: &str, value: i32) -> Result<T, Error> {
    value.try_into().map_err(|_| Error::invalid(name, format!("{value} is not one of its values")))
}
