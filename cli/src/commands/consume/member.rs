//! `asof consume --group`. Invariant: a record is committed only after standard output has taken
//! it, so a crash can repeat records and never skips one.

use std::{pin::pin, time::Duration};

use asof_client::{Consumer, Error, Event, Reason};
use futures_util::future::poll_immediate;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until},
};

use super::{Consume, output_closed};
use crate::{
    commands::schema::Values,
    failure::Failure,
    output::{Output, cannot_write, say},
    signals::Stop,
};

const COMMIT_INTERVAL: Duration = Duration::from_millis(500);

impl Consume {
    pub(super) async fn run_in_group(&self, group: &str) -> Result<(), Failure> {
        let client = self.connection.client()?;
        let mut options = client.consumer(group, [&self.topic]).from(self.from).until(self.stop());
        options = self.session_timeout.into_iter().fold(options, |it, t| it.session_timeout(t));
        options = self.instance.iter().fold(options, |it, id| it.instance_id(id));
        let topic = client.describe_topic(&self.topic).await?.topic;
        let values = self.decoding.values(&client, &topic, self.connection.json);
        let mut consumer = options.open().await?;
        let interrupted = interruption(client.timeout())?;
        let outcome = self.relay(&mut consumer, values, interrupted).await;
        if let (Ok(()), Err(error)) = (&outcome, consumer.close().await) {
            say(format_args!("The group will wait for this member's session to end: {error}"));
        }
        outcome
    }

    async fn relay(
        &self,
        consumer: &mut Consumer,
        mut values: Values,
        mut interrupted: oneshot::Receiver<()>,
    ) -> Result<(), Failure> {
        let mut output = Output::new();
        let mut output_closed = pin!(output_closed());
        let mut commit_at = Instant::now() + COMMIT_INTERVAL;
        let (mut printed, mut failure) = (0, None);
        while self.count != Some(printed) && interrupted.try_recv().is_err() {
            let event = match poll_immediate(consumer.next()).await {
                Some(event) => Some(event),
                None => {
                    output.flush().map_err(cannot_write)?;
                    tokio::select! {
                        biased;
                        _ = &mut interrupted => break,
                        // What is still in the pipe will never be read.
                        () = &mut output_closed => return Ok(()),
                        event = consumer.next() => Some(event),
                        () = sleep_until(commit_at) => None,
                    }
                }
            };
            match event {
                Some(Ok(Some(Event::Record(record)))) => {
                    // On a failure nothing more is committed, or this record would be skipped.
                    let record = values.decode(record).await?;
                    self.print(&mut output, &record).map_err(cannot_write)?;
                    printed += 1;
                }
                Some(Ok(Some(Event::Gap(gap)))) => {
                    self.print_gap(&mut output, &gap).map_err(cannot_write)?;
                }
                Some(Ok(Some(Event::Revoking))) => commit_at = Instant::now(),
                Some(Ok(Some(_))) | None => {}
                Some(Ok(None)) => break,
                Some(Err(error)) => {
                    failure = Some(error);
                    break;
                }
            }
            if Instant::now() >= commit_at {
                output.flush().map_err(cannot_write)?;
                // The next commit covers what this one does not, unless the group has moved on.
                if let Err(error) = consumer.commit().await {
                    say(format_args!("Not committed, so records may be printed again: {error}"));
                }
                commit_at = Instant::now() + COMMIT_INTERVAL;
            }
        }
        output.flush().map_err(cannot_write)?;
        let committed = consumer.commit().await.map_err(|error| {
            Failure::from(error)
                .note("What was printed since the last commit may be printed again.")
        });
        failure.map_or(committed, |error| Err(self.explain(error)))
    }

    fn explain(&self, error: Error) -> Failure {
        match (&error, &self.group) {
            (Error::Refused(it), Some(group)) if it.reason == Reason::OutOfRange => {
                let seek =
                    format!("asof group seek {group} {} --partition P --to earliest", self.topic);
                Failure::from(error).note(format_args!("To move a pointer: {seek}"))
            }
            _ => error.into(),
        }
    }
}

/// Resolves at Ctrl-C. The process ends without a last commit at a second one, or if it is
/// still running after the commit and the farewell have each had `timeout`: it may be stuck
/// writing to a full pipe.
fn interruption(timeout: Duration) -> Result<oneshot::Receiver<()>, Failure> {
    let mut stop = Stop::listen()?;
    let (interrupt, interrupted) = oneshot::channel();
    tokio::spawn(async move {
        stop.requested().await;
        interrupt.send(()).ok();
        tokio::select! {
            () = stop.requested() => {}
            () = sleep(timeout * 3) => {}
        }
        say("error: interrupted; what was printed since the last commit may be printed again");
        std::process::exit(1);
    });
    Ok(interrupted)
}
