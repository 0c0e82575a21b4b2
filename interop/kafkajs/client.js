// KafkaJS behind the line protocol of ../README.md.
//
// Each `send` carries one key, hence one partition, and none overlap: KafkaJS can drop
// part of a retried call that spans brokers (docs/kafka.md). examples/event-bus covers
// calls that span partitions.

import { EventEmitter, once } from 'node:events'
import { readFileSync, writeSync } from 'node:fs'
import { createInterface } from 'node:readline'
import kafkajs from 'kafkajs'

const { CompressionTypes, ConfigResourceTypes, Kafka, Partitioners, logLevel } = kafkajs
const { AclOperationTypes, AclPermissionTypes, AclResourceTypes, ResourcePatternTypes } = kafkajs
const [mode, brokers, ...args] = process.argv.slice(2)

/** @param {...unknown} words */
const say = (...words) => writeSync(1, `${words.join(' ')}\n`)
const input = () => createInterface({ input: process.stdin })

/** @returns {Pick<import('kafkajs').KafkaConfig, 'ssl' | 'sasl'>} */
function login() {
  const { KAFKA_CA, KAFKA_MECHANISM, KAFKA_USER = '', KAFKA_PASSWORD = '' } = process.env
  if (!KAFKA_CA) return {}
  const user = { username: KAFKA_USER, password: KAFKA_PASSWORD }
  return {
    ssl: { ca: readFileSync(KAFKA_CA) },
    sasl:
      KAFKA_MECHANISM === 'SCRAM-SHA-256'
        ? { mechanism: 'scram-sha-256', ...user }
        : { mechanism: 'scram-sha-512', ...user },
  }
}

/** @param {string} clientId */
const connect = (clientId) =>
  new Kafka({
    clientId,
    brokers: brokers.split(','),
    ...login(),
    logLevel: logLevel.WARN,
    logCreator: () => (entry) => console.error(JSON.stringify(entry.log)),
  })

/** @param {string} topic */
async function produce(topic) {
  const producer = connect('producer').producer({
    idempotent: true,
    maxInFlightRequests: 1,
    createPartitioner: Partitioners.DefaultPartitioner,
  })
  await producer.connect()
  /** @type {Map<string, {codec: string, values: string[]}>} */
  const waiting = new Map()
  /** @type {Promise<void> | undefined} */
  let sending
  const drain = async () => {
    for (const [key, { codec, values }] of waiting) {
      waiting.delete(key)
      const [{ partition, baseOffset }] = await producer.send({
        topic,
        compression: codec === 'gzip' ? CompressionTypes.GZIP : CompressionTypes.None,
        messages: values.map((value) => ({ key, value, headers: { trace: codec } })),
      })
      values.forEach((value, i) => say(partition, Number(baseOffset) + i, value))
    }
    sending = undefined
  }
  for await (const line of input()) {
    const [codec, key, value] = line.split(' ')
    const batch = waiting.get(key) ?? { codec, values: [] }
    batch.values.push(value)
    waiting.set(key, batch)
    sending ??= drain()
  }
  await sending
  await producer.disconnect()
}

/**
 * @param {string} topic
 * @param {string} groupId
 * @param {string} name
 */
async function consume(topic, groupId, name) {
  // When its coordinator dies, KafkaJS restarts as a new member and waits out its old session.
  const consumer = connect(name).consumer({
    groupId,
    sessionTimeout: 10_000,
    heartbeatInterval: 1_000,
    maxWaitTimeInMs: 500,
  })
  await consumer.connect()
  await consumer.subscribe({ topics: [topic], fromBeginning: true })
  await consumer.run({
    eachMessage: async ({ partition, message: { offset, key, headers, value } }) => {
      say(name, partition, offset, key, `trace=${headers?.trace}`, value)
    },
  })
  await new Promise((resolve) => input().on('close', resolve))
  await consumer.disconnect()
}

/** @typedef {Record<string, (...args: string[]) => Promise<unknown>>} Commands */

/**
 * @param {string} source
 * @param {string} target
 * @param {string} name
 */
async function transact(source, target, name) {
  const kafka = connect(name)
  const producer = kafka.producer({
    transactionalId: name,
    maxInFlightRequests: 1,
    createPartitioner: Partitioners.DefaultPartitioner,
  })
  const consumer = kafka.consumer({ groupId: target, sessionTimeout: 10_000, maxWaitTimeInMs: 500 })
  /** @type {Map<number, string>} The source's values by offset. It has no gaps. */
  const values = new Map()
  const arrivals = new EventEmitter()
  /** @type {import('kafkajs').Transaction} */
  let transaction
  let [committed, position] = [-1, -1]
  const join = async () => {
    await consumer.connect()
    await consumer.subscribe({ topics: [source], fromBeginning: true })
    await consumer.run({
      autoCommit: false,
      eachMessage: async ({ message: { offset, value } }) => {
        values.set(Number(offset), String(value))
        arrivals.emit('record')
      },
    })
    while (values.size === 0) await once(arrivals, 'record')
    committed = position = Math.min(...values.keys())
  }
  await serve({
    init: () => producer.connect(),
    begin: async () => {
      transaction = await producer.transaction()
    },
    copy: async (count) => {
      if (position < 0) await join()
      for (const end = position + Number(count); position < end; position++) {
        while (!values.has(position)) await once(arrivals, 'record')
        const value = values.get(position) ?? null
        await transaction.send({ topic: target, messages: [{ key: value, value }] })
      }
      const topics = [{ topic: source, partitions: [{ partition: 0, offset: String(position) }] }]
      await transaction.sendOffsets({ consumerGroupId: target, topics })
    },
    commit: async () => {
      await transaction.commit()
      committed = position
    },
    abort: async () => {
      await transaction.abort()
      position = committed
    },
  })
  await Promise.all([consumer.disconnect(), producer.disconnect()])
}

/**
 * @param {import('kafkajs').Admin} admin
 * @returns {Commands}
 */
function commands(admin) {
  const type = ConfigResourceTypes.TOPIC
  return {
    create: async (topic, count, name, value) => {
      const spec = { topic, numPartitions: Number(count), configEntries: [{ name, value }] }
      // KafkaJS turns TOPIC_ALREADY_EXISTS into `false`.
      if (!(await admin.createTopics({ topics: [spec] }))) throw { code: 36 }
    },
    topics: () => admin.listTopics(),
    partitions: async (topic) =>
      (await admin.fetchTopicMetadata({ topics: [topic] })).topics[0].partitions.length,
    grow: async (topic, count) => {
      await admin.createPartitions({ topicPartitions: [{ topic, count: Number(count) }] })
    },
    set: async (topic, name, value) => {
      const resources = [{ type, name: topic, configEntries: [{ name, value }] }]
      await admin.alterConfigs({ validateOnly: false, resources })
    },
    get: async (topic, name) => {
      const resources = [{ type, name: topic, configNames: [name] }]
      const answer = await admin.describeConfigs({ includeSynonyms: false, resources })
      return answer.resources[0].configEntries[0].configValue
    },
    trim: (topic, offset) =>
      admin.deleteTopicRecords({ topic, partitions: [{ partition: 0, offset }] }),
    offset: async (topic, time) =>
      (await admin.fetchTopicOffsetsByTimestamp(topic, Number(time))).find(
        ({ partition }) => partition === 0,
      )?.offset,
    groups: async () => (await admin.listGroups()).groups.map(({ groupId }) => groupId),
    members: async (group) =>
      (await admin.describeGroups([group])).groups[0].members.map(({ clientId }) => clientId),
    committed: async (groupId, topic) =>
      (await admin.fetchOffsets({ groupId, topics: [topic] }))[0].partitions
        .filter(({ offset }) => offset !== '-1')
        .map(({ partition, offset }) => `${partition}:${offset}`),
    'delete-group': async (group) => {
      await admin.deleteGroups([group])
    },
    allow: async (user, kind, resourceName) => {
      const entry = {
        principal: `User:${user}`,
        host: '*',
        operation: AclOperationTypes.READ,
        permissionType: AclPermissionTypes.ALLOW,
        resourceType: kind === 'topic' ? AclResourceTypes.TOPIC : AclResourceTypes.GROUP,
        resourceName,
        resourcePatternType: ResourcePatternTypes.LITERAL,
      }
      await admin.createAcls({ acl: [entry] })
    },
    delete: (topic) => admin.deleteTopics({ topics: [topic] }),
  }
}

/**
 * Finds Kafka's error code inside KafkaJS's wrappers.
 *
 * @param {any} error
 * @returns {number | undefined}
 */
function codeOf(error) {
  if (!error) return undefined
  if (typeof error.code === 'number') return error.code
  return codeOf(error.cause ?? error.errors?.[0] ?? (error.groups ?? error.partitions)?.[0]?.error)
}

/** @param {Commands} table */
async function serve(table) {
  for await (const line of input()) {
    const [command, ...words] = line.split(' ')
    try {
      say('ok', ...[(await table[command](...words)) ?? []].flat())
    } catch (error) {
      console.error(error)
      say('error', codeOf(error) ?? error)
    }
  }
}

async function administer() {
  const admin = connect('admin').admin()
  await admin.connect()
  await serve(commands(admin))
  await admin.disconnect()
}

if (mode === 'produce') await produce(args[0])
else if (mode === 'consume') await consume(args[0], args[1], args[2])
else if (mode === 'transact') await transact(args[0], args[1], args[2])
else await administer()
