//! Whole groups in one process, on simulated disks, links and time.

mod cluster;
mod guards;
mod moves;
mod stories;
mod suite;
