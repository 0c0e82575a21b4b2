//! Whole groups in one process, on simulated disks, links and time.

mod cluster;
mod guards;
mod stories;
mod suite;
