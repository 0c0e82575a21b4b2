// A new worker with no state of its own: it builds its books by replaying history.

import { randomUUID } from 'node:crypto'
import { TOPICS, connect, listen } from './bus.js'

/** @typedef {import('./bus.js').Event} Event */

/**
 * Reads every topic from its start to its present end.
 *
 * @param {string} brokers
 * @returns {Promise<{books: Map<string, Map<string, Event>>, repeats: number}>}
 *   Each topic's events by id, in the order in which they first appear.
 */
export async function replay(brokers) {
  const kafka = connect('ledger', brokers)
  const admin = kafka.admin()
  await admin.connect()
  const ranges = await Promise.all(TOPICS.map((topic) => admin.fetchTopicOffsets(topic)))
  await admin.disconnect()
  let unread = ranges.flat().reduce((sum, { low, high }) => sum + Number(high) - Number(low), 0)

  const books = new Map(TOPICS.map((topic) => [topic, new Map()]))
  let repeats = 0
  /** @type {(value?: unknown) => void} */
  let finish
  const finished = new Promise((resolve) => (finish = resolve))
  const consumer = await listen(kafka, `ledger-${randomUUID()}`, TOPICS, async (events) => {
    for (const event of events) {
      const book = books.get(event.topic)
      if (book?.has(event.id)) repeats += 1
      else book?.set(event.id, event)
    }
    unread -= events.length
    if (unread <= 0) finish()
  })
  await finished
  await consumer.disconnect()
  return { books, repeats }
}
