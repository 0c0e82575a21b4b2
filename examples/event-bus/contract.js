// A contract on the topic `payouts`, through the schema registry's REST API.

import assert from 'node:assert/strict'

const TOPIC = 'payouts'
const PAYOUT = { id: { type: 'string' }, cents: { type: 'integer' } }

/**
 * @param {string} registry Its URL.
 * @param {object} properties A payout's fields, in JSON Schema.
 * @returns {Promise<{status: number, id: number, message: string}>}
 */
async function register(registry, properties) {
  const schema = JSON.stringify({ type: 'object', properties, additionalProperties: false })
  const response = await fetch(`${registry}/subjects/${TOPIC}-value/versions`, {
    method: 'POST',
    headers: { 'content-type': 'application/vnd.schemaregistry.v1+json' },
    body: JSON.stringify({ schemaType: 'JSON', schema }),
  })
  return { status: response.status, ...JSON.parse(await response.text()) }
}

/**
 * What a registry's serializer writes: a zero byte, the schema's id, and the payload.
 *
 * @param {number} id
 * @param {object} payout
 */
function framed(id, payout) {
  const header = Buffer.alloc(5)
  header.writeUInt32BE(id, 1)
  return Buffer.concat([header, Buffer.from(JSON.stringify(payout))])
}

/**
 * Shows that a field can be added, and that changing one is refused, with or without asking.
 *
 * @param {import('kafkajs').Kafka} kafka
 * @param {import('kafkajs').Producer} producer
 * @param {string} registry
 */
export async function keepContract(kafka, producer, registry) {
  const admin = kafka.admin()
  await admin.connect()
  const configEntries = [{ name: 'schema.validation', value: 'payload' }]
  await admin.createTopics({ topics: [{ topic: TOPIC, numPartitions: 1, configEntries }] })
  /** @param {Buffer} value */
  const send = (value) => producer.send({ topic: TOPIC, messages: [{ value }] })

  const first = await register(registry, PAYOUT)
  await send(framed(first.id, { id: 'payout-1', cents: 250 }))
  const second = await register(registry, { ...PAYOUT, reason: { type: 'string' } })
  await send(framed(second.id, { id: 'payout-2', cents: 99, reason: 'late' }))

  const breaking = await register(registry, { ...PAYOUT, cents: { type: 'string' } })
  assert.equal(breaking.status, 409)
  assert.match(breaking.message, /cents/)
  console.log(`    The registry says: ${breaking.message}`)
  const sneaked = send(framed(second.id, { id: 'payout-3', cents: '2.50' }))
  await assert.rejects(sneaked, { type: 'INVALID_RECORD' })

  const [{ high }] = await admin.fetchTopicOffsets(TOPIC)
  assert.equal(high, '2')
  await admin.disconnect()
}
