// @kafkajs/confluent-schema-registry, behind the `schemas` commands of ../README.md.
// Usage: node schemas.js BROKERS

import { randomUUID } from 'node:crypto'
import { createInterface } from 'node:readline'
import { SchemaRegistry, SchemaType } from '@kafkajs/confluent-schema-registry'
import kafkajs from 'kafkajs'

const { Kafka, Partitioners, logLevel } = kafkajs
const kafka = new Kafka({
  brokers: process.argv[2].split(','),
  logLevel: logLevel.WARN,
  logCreator: () => (entry) => console.error(JSON.stringify(entry.log)),
})
const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner })
await producer.connect()

/**
 * @param {string} kind
 * @param {string} shape
 * @returns {{type: SchemaType.AVRO | SchemaType.JSON | SchemaType.PROTOBUF, schema: string}}
 */
function schemaOf(kind, shape) {
  const [isBroken, hasNote] = [shape === 'broken', shape !== 'old']
  if (kind === 'avro') {
    const id = { name: 'id', type: isBroken ? 'string' : 'int' }
    const fields = hasNote ? [id, { name: 'note', type: 'string', default: '' }] : [id]
    const schema = { type: 'record', name: 'Order', namespace: 'shop', fields }
    return { type: SchemaType.AVRO, schema: JSON.stringify(schema) }
  }
  if (kind === 'json') {
    const id = { type: isBroken ? 'string' : 'integer' }
    const properties = hasNote ? { id, note: { type: 'string' } } : { id }
    const schema = { type: 'object', properties, additionalProperties: false }
    return { type: SchemaType.JSON, schema: JSON.stringify(schema) }
  }
  const fields = `${isBroken ? 'string' : 'int32'} id = 1; ${hasNote ? 'string note = 2;' : ''}`
  const schema = `syntax = "proto3"; package shop; message Order { ${fields} }`
  return { type: SchemaType.PROTOBUF, schema }
}

/**
 * @param {string} topic
 * @param {Buffer | string} value
 */
async function produce(topic, value) {
  const [{ baseOffset }] = await producer.send({ topic, messages: [{ value }] })
  return [baseOffset]
}

/** @type {Record<string, (registry: SchemaRegistry, ...words: string[]) => Promise<unknown[]>>} */
const commands = {
  async write(registry, kind, topic, shape, number) {
    const { id } = await registry.register(schemaOf(kind, shape), { subject: `${topic}-value` })
    const order = { id: Number(number), ...(shape === 'old' ? {} : { note: `n${number}` }) }
    return produce(topic, await registry.encode(id, order))
  },

  plain: (_, topic) => produce(topic, '{"id":1}'),

  async read(registry, _, topic, count) {
    const consumer = kafka.consumer({ groupId: randomUUID(), maxWaitTimeInMs: 20 })
    await consumer.connect()
    await consumer.subscribe({ topic, fromBeginning: true })
    /** @type {Buffer[]} */
    const values = []
    await new Promise((finish) =>
      consumer.run({
        eachMessage: async ({ message }) => {
          if (values.push(message.value ?? Buffer.of()) === Number(count)) finish(undefined)
        },
      }),
    )
    await consumer.disconnect()
    const orders = await Promise.all(values.map((value) => registry.decode(value)))
    return orders.map(({ id, note }) => `${id}:${note ?? ''}`)
  },
}

for await (const line of createInterface({ input: process.stdin })) {
  const [command, urls, ...words] = line.split(' ')
  // It takes one address. A new client each time, so that no answer comes from its cache.
  const registry = new SchemaRegistry({ host: urls.split(',')[0] })
  try {
    console.log(['ok', ...(await commands[command](registry, ...words))].join(' '))
  } catch (error) {
    console.error(error)
    const { status, code } = /** @type {{status?: number, code?: number}} */ (error)
    console.log(`error ${status ?? code}`)
  }
}
await producer.disconnect()
