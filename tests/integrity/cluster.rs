//! A coordinator and its workers in this process. The last worker follows a plot.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tandem_coordinator::{Coordinator, Incident, Request, RequestError, Settings, Split, State};
use tandem_kernels::{Device, History};
use tandem_model::Model;
use tandem_step::{Sampled, Sampling, Verify};
use tandem_transport::Node;
use tandem_worker::Worker;
use tokio::runtime::Runtime;

use crate::models::VOCAB;
use crate::saboteur::Plot;

/// The worker that follows the plot, and holds the later layers.
pub const CULPRIT: &str = "second";
const PATIENCE: Duration = Duration::from_secs(600);

pub type Answer = Result<Vec<Sampled>, RequestError>;

pub struct Cluster {
    coordinator: Coordinator,
    pub histories: Vec<History>,
    runtime: Runtime,
}

pub fn settings(verify: Verify) -> Settings {
    Settings {
        split: Split::Layers,
        verify,
        context: Some(2048),
        local_workers: 2,
        remote_workers: Some(0),
        ..Settings::default()
    }
}

/// Its answer's log probabilities include a checksum of all the logits.
pub fn request(seed: usize, prompt: usize, answer: usize) -> Request {
    let mut rng = Rng::with_seed(seed as u64);
    let sampling = Sampling { temperature: 1.0, seed: seed as u64, logprobs: Some(5), ..Sampling::GREEDY };
    Request::new((0..prompt).map(|_| rng.u32(..VOCAB as u32)).collect(), Some(answer), sampling)
}

impl Cluster {
    pub fn new(device: Device, model: &Arc<Model>, verify: Verify, plot: Option<&Plot>) -> Self {
        Self::with(device, model, settings(verify), plot)
    }

    pub fn with(device: Device, model: &Arc<Model>, settings: Settings, plot: Option<&Plot>) -> Self {
        let (runtime, node, count) = (Runtime::new().unwrap(), Node::default(), settings.local_workers);
        let _entered = runtime.enter();
        let (coordinator, door, driver) = tandem_coordinator::start(model.clone(), settings, node.clone());
        let mut histories = Vec::new();
        for name in &["first", CULPRIT][..count] {
            let mut worker = Worker::new(name.to_string(), device, None).unwrap();
            if let Some(plot) = plot.filter(|_| *name == CULPRIT).cloned() {
                worker = worker.wrapping(move |device| plot.wrap(device));
            }
            histories.push(worker.history());
            let door = door.clone();
            runtime
                .spawn(worker.serve_locally(node.clone(), model.clone(), move |reports| door.admit(reports)));
        }
        let (driver, mut status) = (runtime.spawn(driver), coordinator.watch());
        runtime.block_on(async {
            tokio::select! {
                stopped = driver => panic!("{stopped:?}"),
                _ = tokio::time::sleep(PATIENCE) => panic!("{:?}", coordinator.status()),
                _ = status.wait_for(|status| status.state == State::Ready) => (),
            }
        });
        Self { coordinator, histories, runtime }
    }

    pub fn ask(&self, request: Request) -> Answer {
        self.ask_together(vec![request]).remove(0)
    }

    pub fn ask_together(&self, requests: Vec<Request>) -> Vec<Answer> {
        let all = async {
            let (mut generations, mut answers) = (Vec::new(), Vec::new());
            for request in requests {
                generations.push(self.coordinator.generate(request).await.unwrap());
            }
            for mut generation in generations {
                let mut events = Vec::new();
                while generation.recv_many(&mut events, usize::MAX).await > 0 {}
                answers.push(events.into_iter().map(|event| Ok(event?.sampled)).collect());
            }
            answers
        };
        let answers = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, all).await });
        answers.unwrap_or_else(|_| panic!("{:?}", self.coordinator.status()))
    }

    pub fn incidents(&self) -> Vec<Incident> {
        self.coordinator.status().incidents
    }

    /// The culprit's layers and kernels, as `status` gives them.
    pub fn culprit(&self) -> tandem_coordinator::StageStatus {
        self.coordinator.status().stages.into_iter().find(|stage| stage.worker == CULPRIT).unwrap()
    }
}
