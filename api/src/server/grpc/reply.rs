//! From updates and the status to the messages of the `.proto` file.

use tandem_coordinator::{Incident, State, Status};
use tandem_proto::inference as proto;
use tandem_proto::inference::piece::Kind;
use tandem_step::{Sampled, Verify};

use crate::{End, Finish, Piece, Update, Usage};

/// `digest` has the tokens of the updates before this one.
pub fn update(update: Update, digest: &mut proto::Digest, verify: Verify) -> proto::Update {
    update.sampled.iter().for_each(|sampled| digest.add(sampled.token));
    proto::Update {
        token: update.sampled.map(token),
        pieces: update.pieces.into_iter().map(piece).collect(),
        prompt_scores: update.prompt_scores.into_iter().map(token).collect(),
        end: update.end.map(|last| end(last, update.usage, digest, verify)),
    }
}

fn token(Sampled { token, logprobs }: Sampled) -> proto::Token {
    let top = logprobs.iter().flat_map(|logprobs| &logprobs.top);
    let alternatives = top.map(|&(id, logprob)| proto::Alternative { id, logprob }).collect();
    proto::Token { id: token, logprob: logprobs.map(|logprobs| logprobs.chosen), alternatives }
}

fn piece(piece: Piece) -> proto::Piece {
    let kind = match piece {
        Piece::Text(text) => Kind::Text(text),
        Piece::Reasoning(text) => Kind::Reasoning(text),
        Piece::Call { id, name } => Kind::Call(proto::ToolCall { id, name, arguments: String::new() }),
        Piece::Arguments(json) => Kind::Arguments(json),
    };
    proto::Piece { kind: Some(kind) }
}

fn end(End { finish, repairs }: End, usage: Usage, digest: &proto::Digest, verify: Verify) -> proto::End {
    let (finish, stop_string) = match finish {
        Finish::Stop => (proto::Finish::Stop, String::new()),
        Finish::StopString(stop) => (proto::Finish::StopString, stop),
        Finish::Calls => (proto::Finish::Calls, String::new()),
        Finish::Length => (proto::Finish::Length, String::new()),
    };
    let verify = match verify {
        Verify::Off => proto::Verify::Off,
        Verify::Standard => proto::Verify::Standard,
        Verify::Full => proto::Verify::Full,
    };
    proto::End {
        finish: finish.into(),
        stop_string,
        usage: Some(proto::Usage {
            prompt_tokens: usage.prompt_tokens as u32,
            cached_tokens: usage.cached_tokens as u32,
            completion_tokens: usage.completion_tokens as u32,
            reasoning_tokens: usage.reasoning_tokens as u32,
        }),
        integrity: Some(proto::Integrity {
            verify: verify.into(),
            repairs: repairs.into_iter().map(incident).collect(),
        }),
        digest: digest.bytes(),
    }
}

pub fn status(status: Status) -> proto::Status {
    let state = match status.state {
        State::Waiting => proto::State::Waiting,
        State::Loading => proto::State::Loading,
        State::Ready => proto::State::Ready,
    };
    let json = serde_json::json!(status).to_string();
    let stages = status.stages.into_iter().map(|stage| proto::Stage {
        worker: stage.worker,
        device: stage.device,
        first_layer: stage.layers.start as u32,
        end_layer: stage.layers.end as u32,
        weight_bytes: stage.weight_bytes,
        loaded_bytes: stage.loaded_bytes,
        kv_bytes: stage.kv_bytes,
        kernels: stage.kernels,
    });
    proto::Status {
        model: status.model,
        state: state.into(),
        detail: status.detail,
        context: status.context as u32,
        stages: stages.collect(),
        spare: status.spare,
        load: Some(proto::Load {
            running: status.load.running as u32,
            queued: status.load.queued as u32,
            pages_used: status.load.pages_used as u32,
            pages: status.load.pages as u32,
        }),
        incidents: status.incidents.into_iter().map(incident).collect(),
        json,
    }
}

pub fn incident(incident: Incident) -> proto::Incident {
    let Incident { number, time, kind, worker, device, layer, operation, position, cause, repair } = incident;
    let [layer, position] = [layer, position].map(|index| index.map(|index| index as u32));
    proto::Incident { number, time, kind, worker, device, layer, operation, position, cause, repair }
}
