//! A loaded stage: takes frames, runs them on its backend, and passes them on.

use std::collections::VecDeque;
use std::convert::Infallible;

use tandem_kernels::{Backend, Output, PageTables};
use tandem_step::Fault;
use tandem_transport::{Cargo, Frame, Inbox, Outlet};

use crate::Result;

pub(crate) struct Stage {
    pub index: u32,
    pub last: bool,
    pub checks_input: bool,
    pub backend: Box<dyn Backend>,
    pub tables: PageTables,
}

impl Stage {
    /// Runs until the link is closed or something fails. The device is given the next step, if there is
    /// one, before the host waits for the last.
    pub fn run(mut self, inbox: &mut Inbox, outlet: &Outlet) -> Result<Infallible> {
        let mut running = VecDeque::new();
        loop {
            if running.is_empty() || (running.len() < self.backend.queue_depth() && !inbox.is_empty()) {
                let frame = inbox.blocking_receive()?;
                if let Cargo::Step(step) = &frame.cargo {
                    self.backend.submit(&self.tables.admit(step)?, &frame.rows, &[])?;
                }
                running.push_back(frame);
            } else if let Some(frame) = running.pop_front() {
                outlet.send(self.finish(frame)?);
            }
        }
    }

    fn finish(&mut self, frame: Frame) -> Result<Frame> {
        if !matches!(frame.cargo, Cargo::Step(_)) {
            return Ok(frame);
        }
        let Output { rows, sampled, mut faults, input_sum, rows_sum, .. } = self.backend.collect()?;
        if self.checks_input && input_sum != frame.rows_sum {
            faults.insert(0, Fault::Activations);
        }
        Ok(if !faults.is_empty() {
            Frame { cargo: Cargo::Faulted { seat: self.index, faults }, rows: Vec::new(), ..frame }
        } else if self.last {
            Frame { cargo: Cargo::Sampled(sampled), rows, ..frame }
        } else {
            Frame { rows, rows_sum, ..frame }
        })
    }
}
