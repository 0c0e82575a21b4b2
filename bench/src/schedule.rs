//! Which cluster runs what, and when.
//!
//! Invariant: one cluster runs at a time, and no job that has a result is run again. A pair's
//! rate comes from each system's first peak, so that it is the same in every repeat. A job that
//! fails costs only its own result.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::{
    cluster::Programs,
    options::Options,
    report,
    results::{Job, Results, Row, Values},
    system::{Server, System, Workload},
    workloads::{LARGE, SMALL, Session, WINDOWS},
};

struct Schedule<'a> {
    options: &'a Options,
    programs: Programs,
    systems: Vec<System>,
    workloads: Vec<Workload>,
    results: Results,
    /// Not tried again until the run is resumed.
    failed: Vec<(u32, Job)>,
    began: Instant,
    /// The warm Kafka cluster, between its turns.
    warm: Option<Session<'a>>,
}

pub async fn run(options: &Options) -> Result<()> {
    let has_set = !options.settings.set.is_empty();
    let mut systems = chosen(&options.systems);
    ensure!(has_set || !options.systems.iter().any(|it| it.is_set()), "that system needs --set");
    systems.retain(|system| has_set || !system.is_set());
    let mut workloads = chosen(&options.workloads);
    if options.settings.rate.is_none() {
        workloads.extend(workloads.clone().into_iter().filter_map(Workload::peak));
        workloads = chosen(&workloads);
    }

    let out = options.site.out();
    let programs = Programs::new(&options.site, &out, &options.peers, &options.settings.kafka_set)?;
    let results = Results::open(&out, &options.settings, programs.facts(&systems)?)?;
    eprintln!("Results go to {}", out.display());

    let (failed, began) = (Vec::new(), Instant::now());
    let mut schedule =
        Schedule { options, programs, systems, workloads, results, failed, began, warm: None };
    schedule.run().await?;
    report::write(&schedule.results)?;
    let failures = schedule.failed.len();
    ensure!(failures == 0, "{failures} failed; the servers' logs are in {}/logs", out.display());
    Ok(())
}

/// All of them if none is named, and in their own order.
fn chosen<T: ValueEnum + PartialEq>(named: &[T]) -> Vec<T> {
    let all = T::value_variants().iter();
    all.filter(|it| named.is_empty() || named.contains(it)).cloned().collect()
}

fn is_for_warm_jvm(job: &Job) -> bool {
    job.system.server() == Server::Kafka && job.workload.needs_warmth()
}

impl<'a> Schedule<'a> {
    async fn run(&mut self) -> Result<()> {
        for repeat in 1..=self.options.repeats {
            let mut order = self.systems.clone();
            if repeat % 2 == 0 {
                order.reverse();
            }
            // The second pass has what waited for a rival's peak, or for a cluster that starts.
            for &system in order.iter().chain(&order) {
                let jobs = self.jobs(system, false).into_iter();
                let (warm, fresh) = jobs.partition(is_for_warm_jvm);
                self.session(repeat, warm).await?;
                self.session(repeat, fresh).await?;
            }
        }
        self.warm = None;
        for system in self.systems.clone() {
            for job in self.jobs(system, true) {
                self.session(1, vec![job]).await?;
            }
        }
        Ok(())
    }

    fn jobs(&self, system: System, alone: bool) -> Vec<Job> {
        let workloads = self.workloads.iter().filter(|it| it.stands_alone() == alone);
        let has_schema = system.is_set() && self.options.settings.schema.is_some();
        let cases = |&workload: &Workload| {
            let cases = match workload {
                _ if !system.runs(workload) => vec![],
                Workload::Bulk | Workload::BulkLatency if has_schema => vec![],
                Workload::Pipeline => WINDOWS.iter().map(u32::to_string).collect(),
                Workload::Partitions => vec![SMALL.into(), LARGE.into()],
                Workload::BusLatency | Workload::BulkLatency => {
                    system.rivals(&self.systems).iter().map(System::to_string).collect()
                }
                _ => vec![String::new()],
            };
            cases.into_iter().map(move |case| Job::new(system, workload, case))
        };
        workloads.flat_map(cases).collect()
    }

    async fn open(&mut self, job: &Job) -> Result<Session<'a>> {
        if let Some(mut warm) = self.warm.take() {
            let is_wanted = is_for_warm_jvm(job);
            match if is_wanted { warm.wake().await } else { warm.park().await } {
                Ok(()) if is_wanted => return Ok(warm),
                Ok(()) => self.warm = Some(warm),
                Err(error) => eprintln!("The warm Kafka is given up: {error:#}"),
            }
        }
        let mut session = Session::start(self.options, &self.programs, job).await?;
        if is_for_warm_jvm(job) {
            session.warm_up().await?;
        }
        Ok(session)
    }

    /// Runs on one cluster those of `jobs` that are due. After a failure the rest get a new one,
    /// unless it is the warm Kafka and can be cleared.
    async fn session(&mut self, repeat: u32, jobs: Vec<Job>) -> Result<()> {
        let (mut running, is_kept) = (None, jobs.iter().any(is_for_warm_jvm));
        for job in jobs {
            let rate = self.options.settings.rate.map(f64::from).or(rate(&self.results, &job));
            if self.results.has(repeat, &job)
                || self.failed.contains(&(repeat, job.clone()))
                || (job.workload.peak().is_some() && rate.is_none())
            {
                continue;
            }
            let mut session = match running.take() {
                Some(session) => session,
                None => match self.open(&job).await {
                    Ok(session) => session,
                    Err(error) => return self.record(repeat, job, Err(error)),
                },
            };
            let outcome = session.run(&job, rate.unwrap_or_default()).await;
            let is_sound = outcome.is_ok();
            self.record(repeat, job, outcome)?;
            if is_sound || (is_kept && session.clear().await.is_ok()) {
                running = Some(session);
            }
        }
        if let Some(mut session) = running.filter(|_| is_kept)
            && session.clear().await.is_ok()
        {
            self.warm = Some(session);
        }
        Ok(())
    }

    fn record(&mut self, repeat: u32, job: Job, outcome: Result<Vec<Values>>) -> Result<()> {
        let heading = format!("[{:4}s] {repeat} {}", self.began.elapsed().as_secs(), job.label());
        match outcome {
            Ok(all) => {
                all.iter().for_each(|values| eprintln!("{heading}: {}", report::line(values)));
                let row = |values| Row { repeat, job: job.clone(), values, failure: None };
                self.results.add(all.into_iter().map(row).collect())
            }
            Err(error) => {
                eprintln!("{heading} FAILED: {error:#}");
                self.failed.push((repeat, job.clone()));
                let (values, failure) = (Values::new(), Some(format!("{error:#}")));
                self.results.add(vec![Row { repeat, job, values, failure }])
            }
        }
    }
}

/// Half the peak of the slower of a latency job's system and its rival, once both are known.
fn rate(results: &Results, job: &Job) -> Option<f64> {
    let (workload, rival) = (job.workload.peak()?, System::from_str(&job.case, false).ok()?);
    let peak =
        |system| results.samples(&Job::new(system, workload, ""), "records_per_s").first().copied();
    Some(peak(job.system)?.min(peak(rival)?) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::row;

    #[test]
    fn a_pair_runs_at_half_the_first_peak_of_the_slower() {
        let peak = |system, rate| row(Job::new(system, Workload::Bus, ""), "records_per_s", rate);
        let ours = Job::new(System::AsofKafka, Workload::BusLatency, System::Kafka);
        let theirs = Job::new(System::Kafka, Workload::BusLatency, System::AsofKafka);
        let mut results = Results::default();
        results.rows.push(peak(System::AsofKafka, 900.0));
        assert_eq!(rate(&results, &ours), None);
        results.rows.extend([peak(System::Kafka, 600.0), peak(System::Kafka, 100.0)]);
        assert_eq!([rate(&results, &ours), rate(&results, &theirs)], [Some(300.0); 2]);
    }
}
