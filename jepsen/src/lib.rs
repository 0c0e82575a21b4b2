//! Asof's fault harness, history checkers and simulator.
//!
//! A run follows a seeded [`schedule`] of faults while clients write and read
//! [`payload`]s, and leaves a [`history`]. [`check`] judges the history and
//! [`report`] draws it. These five use no I/O and no clock. [`run`] does all
//! this to real processes, and a [`campaign`] is many runs. [`sim`] does it to
//! the real node logic on simulated time, network and disks. Both also run the
//! [`workloads`] that have topics and checkers of their own.

pub mod campaign;
pub mod check;
pub mod history;
pub mod payload;
pub mod report;
pub mod run;
pub mod schedule;
pub mod sim;
mod trail;
pub mod workloads;
