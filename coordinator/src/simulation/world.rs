//! Workers, links and clients in virtual time, around the production state machine.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_proto::cluster::failure::Site;
use tandem_proto::cluster::report::Kind;
use tandem_proto::cluster::{self, Assignment, Failure, Ready};
use tandem_step::{Drafts, Fault, Limits, PAGE_TOKENS, Phase, Sampled, Step};
use tandem_transport::Cargo;

use super::client::{Client, Wish};
use super::toy::{Device, POISON, Toy, VOCAB};
use crate::assignment::{Placement, Seat};
use crate::machine::{Action, Input, Machine};
use crate::members::{Member, MemberId, Members};
use crate::scheduler::RequestId;
use crate::{Event, Incident, PlanError, RequestError, Settings, Split, StageStatus, State, Status};

const TICK: Duration = Duration::from_millis(250);
pub const LAYERS: usize = 64;

#[derive(Clone)]
pub struct Setup {
    pub toy: Toy,
    pub settings: Settings,
    pub limits: Limits,
    pub workers: usize,
    /// The workers that the model needs. With no more than that, the context is halved if it `shrinks`.
    pub needed: usize,
    pub shrinks: bool,
    pub ranks: usize,
    /// The model has a prediction head.
    pub head: bool,
    /// Seconds for the whole model: a step, and each row of it.
    pub step: f64,
    pub row: f64,
    pub latency: Duration,
}

impl Setup {
    fn place(&self, members: &Members, plan: u64) -> Result<Placement, PlanError> {
        let offered = members.0.len();
        if offered < self.needed {
            let (needed, offered) = (1024 * self.needed as u64, 1024 * offered as u64);
            return Err(PlanError::DoesNotFit {
                context: 1,
                short: needed - offered,
                offered,
                devices: 1,
                fits: None,
            });
        }
        let used = if self.settings.split == Split::Auto { offered.min(self.needed + 1) } else { offered };
        if used > LAYERS * self.ranks {
            return Err(PlanError::TooManyDevices { layers: LAYERS, devices: used });
        }
        let seat = |(seat, (&member, details)): (u32, (_, &Member))| Seat {
            member,
            assignment: Assignment { plan, stage: seat, ..Assignment::default() },
            status: StageStatus { worker: details.name.clone(), ..StageStatus::default() },
        };
        Ok(Placement {
            seats: (0..).zip(&members.0).take(used).map(seat).collect(),
            stages: used.div_ceil(self.ranks),
            limits: self.limits,
            context: self.limits.pages * PAGE_TOKENS
                / if self.shrinks && used == self.needed { 2 } else { 1 },
            cost: 0.8f64.powi(used as i32),
            drafts: self.head && self.settings.speculate,
            urgent: false,
            speed: Default::default(),
            reasons: Vec::new(),
        })
    }
}

#[derive(Default)]
pub struct Worker {
    pub device: Option<Device>,
    /// It takes no more steps or orders.
    pub silent: bool,
    /// Every device that it opens has this.
    pub defect: Option<Fault>,
    /// It reports this instead of loading.
    pub refusal: Option<Site>,
    busy_until: Duration,
}

enum Due {
    Input(Input),
    /// Lost if its plan is gone.
    Frame {
        plan: u64,
        seat: usize,
        step: Step,
        result: Option<Result<Vec<Sampled>, Cargo>>,
    },
}

pub struct World {
    pub setup: Setup,
    pub now: Duration,
    machine: Machine,
    agenda: BTreeMap<(Duration, u64), Due>,
    /// Numbers members, steps and the agenda.
    counter: u64,
    pub workers: BTreeMap<MemberId, Worker>,
    plan: Option<u64>,
    pub seats: Vec<MemberId>,
    pub clients: BTreeMap<RequestId, Client>,
    pub incidents: Vec<(Duration, Incident)>,
    /// A kernel is wrong, and the coordinator cannot know yet.
    pub deceived: bool,
    last_ready: Duration,
}

impl World {
    /// Returns when it is ready.
    pub fn new(setup: Setup) -> Self {
        let mut world = Self::starting(setup);
        world.run_until(|world| world.status().state == State::Ready);
        world
    }

    pub fn starting(mut setup: Setup) -> Self {
        setup.settings.remote_workers = Some(setup.workers);
        let planning = setup.clone();
        let planner = Box::new(move |members: &_, plan, _| planning.place(members, plan));
        let mut world = Self {
            machine: Machine::new(setup.settings.clone(), planner, VOCAB, setup.toy.recurrent, 0),
            setup,
            now: Duration::ZERO,
            agenda: BTreeMap::new(),
            counter: 0,
            workers: BTreeMap::new(),
            plan: None,
            seats: Vec::new(),
            clients: BTreeMap::new(),
            incidents: Vec::new(),
            deceived: false,
            last_ready: Duration::ZERO,
        };
        (0..world.setup.workers).for_each(|_| world.join());
        world.after(TICK, Input::Tick);
        world
    }

    pub fn status(&self) -> &Status {
        self.machine.status()
    }

    fn schedule(&mut self, time: Duration, due: Due) {
        self.counter += 1;
        self.agenda.insert((time, self.counter), due);
    }

    pub fn after(&mut self, delay: Duration, input: Input) {
        self.schedule(self.now + delay, Due::Input(input));
    }

    pub fn join(&mut self) {
        let (id, address) = (self.counter, Some(([127, 0, 0, 1], 1).into()));
        let device = cluster::Device { id: "toy".into(), ..Default::default() };
        self.workers.insert(id, Worker::default());
        self.after(
            Duration::ZERO,
            Input::Joined(id, Member { name: format!("w{id}"), device, address, link: None }),
        );
    }

    /// The coordinator hears of it after `delay`.
    pub fn kill(&mut self, member: MemberId, delay: Duration) {
        self.workers.remove(&member);
        self.after(delay, Input::Left(member));
    }

    pub fn report_failure(&mut self, member: MemberId, site: Site, cause: &str) {
        let failure = Failure { plan: self.plan.unwrap_or(u64::MAX), cause: cause.into(), site: site.into() };
        self.workers.entry(member).and_modify(|worker| worker.device = None);
        self.after(self.setup.latency, Input::Reported(member, Kind::Failure(failure)));
    }

    pub fn device(&mut self, seat: usize) -> Option<&mut Device> {
        self.workers.get_mut(self.seats.get(seat)?).filter(|worker| !worker.silent)?.device.as_mut()
    }

    pub fn submit(&mut self, wish: Wish) -> Result<RequestId, RequestError> {
        let id = self.machine.submit(wish.request())?;
        self.clients.insert(id, Client::new(self.setup.toy, wish, self.now));
        self.act();
        Ok(id)
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.clients.remove(&id);
        self.give(Input::Cancelled(id));
    }

    pub fn give(&mut self, input: Input) {
        self.machine.take(input, self.now);
        self.act();
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.agenda.first_key_value().is_some_and(|((time, _), _)| *time <= end) {
            self.advance();
        }
        self.now = end;
    }

    #[track_caller]
    pub fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let end = self.now + Duration::from_secs(3600);
        while !done(self) {
            assert!(self.now < end, "it hangs: {:#?}", self.status());
            self.advance();
        }
    }

    /// Runs until every request has ended, and nothing may be held any more.
    #[track_caller]
    pub fn finish(&mut self) {
        self.run_until(|world| world.clients.values().all(|client| client.end.is_some()));
        self.run_until(|world| world.status().load.running + world.status().load.queued == 0);
        assert_eq!(self.status().load.pages_used, 0);
    }

    fn advance(&mut self) {
        let ((time, _), due) = self.agenda.pop_first().expect("there is always a tick");
        self.now = time;
        match due {
            Due::Input(input) => {
                if matches!(input, Input::Tick) {
                    self.after(TICK, Input::Tick);
                }
                self.give(input);
            }
            Due::Frame { plan, .. } if self.plan != Some(plan) => (),
            Due::Frame { seat, step, result: Some(result), .. } if seat == self.seats.len() => {
                let time = Duration::ZERO;
                let drafted = |sampled: Vec<_>| {
                    let tokens = Toy::draft(&step, &sampled);
                    Cargo::Sampled(sampled, Drafts { tokens, time })
                };
                self.give(Input::Returned(result.map_or_else(|faulted| faulted, drafted)));
            }
            Due::Frame { plan, seat, step, result } => self.compute(plan, seat, step, result),
        }
    }

    /// Every seat runs the whole toy on its own memory, and any that disagrees spoils the tokens.
    fn compute(&mut self, plan: u64, seat: usize, step: Step, before: Option<Result<Vec<Sampled>, Cargo>>) {
        let number = self.counter;
        let Some(device) = self.device(seat) else { return };
        let result = match before {
            Some(Err(faulted)) => Err(faulted),
            before => match (device.run(&step, number), before) {
                (Err(faults), _) => {
                    Err(Cargo::Faulted(faults.into_iter().map(|fault| (seat as u32, fault)).collect()))
                }
                (Ok(own), Some(Ok(earlier))) => {
                    let merge =
                        |(own, earlier)| if own == earlier { own } else { Sampled { logprobs: None, ..own } };
                    Ok(own.into_iter().zip(earlier).map(merge).collect())
                }
                (Ok(own), _) => Ok(own),
            },
        };
        let row = if step.phase == Phase::Prefill { self.setup.row } else { self.setup.step / 50.0 };
        let seconds = (self.setup.step + row * step.rows() as f64) / self.seats.len() as f64;
        let worker = self.workers.get_mut(&self.seats[seat]).expect("it has a device");
        worker.busy_until = worker.busy_until.max(self.now) + Duration::from_secs_f64(seconds);
        let arrival = worker.busy_until + self.setup.latency;
        self.schedule(arrival, Due::Frame { plan, seat: seat + 1, step, result: Some(result) });
    }

    fn act(&mut self) {
        for action in self.machine.actions(self.now) {
            match action {
                Action::Order(member, assignment) => self.order(member, assignment),
                Action::Connect { plan, .. } => (self.plan, self.seats) = (Some(plan), Vec::new()),
                Action::Disconnect => self.plan = None,
                Action::Send(frame) => {
                    let (Cargo::Step(step), Some(plan)) = (frame.cargo, self.plan) else {
                        panic!("a stray frame")
                    };
                    self.schedule(
                        self.now + self.setup.latency,
                        Due::Frame { plan, seat: 0, step, result: None },
                    );
                }
                Action::Tell(id, event) => self.tell(id, event),
                Action::Report(incident) => {
                    self.deceived &= incident.kind != "kernel";
                    self.incidents.push((self.now, incident));
                }
                Action::Stop(error) => panic!("{error}"),
            }
        }
        if self.status().state == State::Ready {
            self.last_ready = self.now;
        } else if self.deceived {
            // The device went before its kernel was audited, so nobody will ever know.
            self.deceived = false;
            self.clients.values_mut().for_each(|client| client.misled = false);
        }
    }

    fn order(&mut self, member: MemberId, assignment: Option<Assignment>) {
        self.seats.extend(assignment.as_ref().map(|_| member));
        let Some(worker) = self.workers.get_mut(&member).filter(|worker| !worker.silent) else { return };
        if let Some(site) = worker.refusal.filter(|_| assignment.is_some()) {
            return self.report_failure(member, site, "it refuses");
        }
        worker.device = assignment.as_ref().map(|_| Device::new(self.setup.toy, self.setup.limits));
        worker.device.iter_mut().for_each(|device| device.lasting = worker.defect.clone());
        if let Some(Assignment { plan, .. }) = assignment {
            let ready = Kind::Ready(Ready { plan, ..Ready::default() });
            self.after(Duration::from_millis(20 + member % 50), Input::Reported(member, ready));
        }
    }

    /// The checker. A token must be the right one, and an error must have a reason.
    fn tell(&mut self, id: RequestId, event: Result<Event, RequestError>) {
        let context = self.status().context;
        let client = self.clients.get_mut(&id).expect("a client that has left is told nothing");
        assert!(client.end.is_none(), "request {id} has already ended");
        let error = match event {
            Ok(event) => {
                assert!(self.deceived || !client.misled, "request {id} goes on after a wrong token");
                client.misled |= !client.receive(event, context, self.now);
                return assert!(self.deceived || !client.misled, "request {id} got a wrong token");
            }
            Err(error) => error,
        };
        let since = self.incidents.iter().filter(|(time, _)| *time >= client.last_heard());
        let count = |kind: &str| since.clone().filter(|(_, incident)| incident.kind == kind).count();
        // A scored prompt's replay may release tokens before it has passed the rows that were not finite.
        let overflows = self
            .incidents
            .iter()
            .filter(|(time, incident)| incident.kind == "not_finite" && *time >= client.times[0]);
        let again = if client.wish.scored { overflows.count() } else { count("not_finite") } > 1;
        let reasons = [
            ("repairs in a row", since.clone().count() >= 7),
            ("may be wrong", count("kernel") > 0 && client.times.len() > 1),
            ("not finite", client.wish.prompt.contains(&POISON) || again),
            ("short of workers", self.now >= self.last_ready + Duration::from_secs(60)),
            ("context of only", client.tokens.len().max(client.wish.prompt.len()) >= context),
        ];
        let text = error.to_string();
        assert!(reasons.iter().any(|(words, holds)| text.contains(words) && *holds), "request {id}: {text}");
        client.end = Some(Err(error));
    }
}
