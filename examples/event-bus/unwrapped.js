// A service that bypasses `emit`, and so writes no audit entry. The cluster writes one anyway.

import assert from 'node:assert/strict'
import { connect, listen, startProducer } from './bus.js'

const TOPIC = 'refunds'
const TRAIL = 'asof.audit'

/**
 * Sends some refunds with no wrapper, and checks that each has one entry in the trail.
 *
 * @param {string} brokers
 * @returns {Promise<number>} How many there were.
 */
export async function refundWithoutWrapper(brokers) {
  const kafka = connect('refunds', brokers)
  const admin = kafka.admin()
  await admin.connect()
  const configEntries = [{ name: 'audit.required', value: 'true' }]
  await admin.createTopics({ topics: [{ topic: TOPIC, configEntries }], timeout: 30_000 })
  await admin.disconnect()

  const producer = await startProducer(kafka)
  const refunds = [500, 1200, 75].map((cents, i) => ({ id: `refund-${i}`, cents }))
  const messages = refunds.map((refund) => ({ key: 'customer-1', value: JSON.stringify(refund) }))
  await producer.send({ topic: TOPIC, messages })
  await assert.rejects(producer.send({ topic: TRAIL, messages }), {
    type: 'TOPIC_AUTHORIZATION_FAILED',
  })
  await producer.disconnect()

  /** @type {Record<string, unknown>[]} */
  const entries = []
  /** @type {(value?: unknown) => void} */
  let finish
  const finished = new Promise((resolve) => (finish = resolve))
  const consumer = await listen(kafka, 'auditor', [TRAIL], async (events) => {
    entries.push(...events.map((event) => ({ ...event })))
    if (entries.length >= refunds.length) finish()
  })
  await finished
  await consumer.disconnect()
  assert.deepEqual(
    entries.map(({ originalTopic, offset, payload }) => [originalTopic, offset, payload]),
    refunds.map((refund, offset) => [TOPIC, offset, refund]),
  )
  return refunds.length
}
