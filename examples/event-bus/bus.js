// What every service on the bus shares. It is plain KafkaJS and knows nothing of Asof.

import kafkajs from 'kafkajs'

const { CompressionTypes, Kafka, Partitioners, logLevel } = kafkajs

export const TOPICS = ['orders', 'payments', 'invoices', 'audit']

/**
 * @typedef {object} Event
 * @property {string} topic
 * @property {string} id The same on every delivery, so that readers can drop repeats.
 * @property {string} customer The key: one customer's events stay in order.
 * @property {number} cents
 * @property {string} trace Shared by all the events that one order causes.
 */

/**
 * @param {string} clientId
 * @param {string} brokers Addresses, separated by commas.
 */
export function connect(clientId, brokers) {
  return new Kafka({
    clientId,
    brokers: brokers.split(','),
    logLevel: logLevel.WARN,
    logCreator: () => (entry) => console.error(`    ${clientId}: ${entry.log.message}`),
  })
}

/** @param {import('kafkajs').Kafka} kafka */
export async function startProducer(kafka) {
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner })
  await producer.connect()
  return producer
}

/**
 * Sends each event to its topic and to the audit topic, all in one call.
 *
 * @param {import('kafkajs').Producer} producer
 * @param {Event[]} events
 */
export async function emit(producer, events) {
  const topicMessages = events.flatMap(({ topic, id, customer, cents, trace }) => {
    const value = JSON.stringify({ id, cents })
    const messages = [{ key: customer, value, headers: { 'trace-id': trace } }]
    return [
      { topic, messages },
      { topic: 'audit', messages },
    ]
  })
  await producer.sendBatch({ topicMessages, compression: CompressionTypes.GZIP })
}

/**
 * Joins a group and hands `handle` its events. They are committed once it resolves,
 * so a crash repeats events and never skips them.
 *
 * @param {import('kafkajs').Kafka} kafka
 * @param {string} groupId
 * @param {string[]} topics
 * @param {(events: Event[]) => Promise<void>} handle
 */
export async function listen(kafka, groupId, topics, handle) {
  const consumer = kafka.consumer({
    groupId,
    sessionTimeout: 10_000,
    heartbeatInterval: 1_000,
    maxWaitTimeInMs: 500,
  })
  await consumer.connect()
  await consumer.subscribe({ topics, fromBeginning: true })
  await consumer.run({
    eachBatch: ({ batch: { topic, messages } }) =>
      handle(
        messages.map(({ key, value, headers }) => ({
          ...JSON.parse(String(value)),
          topic,
          customer: String(key),
          trace: String(headers?.['trace-id']),
        })),
      ),
  })
  return consumer
}
