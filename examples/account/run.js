// Four tellers race to withdraw from one account. Exits 0 only if it is never overdrawn.
// Usage: node run.js [ASOF_BINARY]

import assert from 'node:assert/strict'
import { existsSync } from 'node:fs'
import { fileURLToPath } from 'node:url'
import kafkajs from 'kafkajs'
import { startCluster } from '../event-bus/cluster.js'
import { Account, refusal } from './account.js'

const DEADLINE_MS = 120_000
const TOPIC = 'account-17'
const TELLERS = 4
const WITHDRAWALS_EACH = 10
const DEPOSIT = 620
const AMOUNT = 30

/** @param {string} message */
function fail(message) {
  console.error(message)
  process.exit(1)
}

setTimeout(() => fail('Gave up: the last step did not finish.'), DEADLINE_MS)
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => fail('Interrupted.'))
process.env.KAFKAJS_NO_PARTITIONER_WARNING = '1'

const binary = process.argv[2] ?? fileURLToPath(new URL('../../target/debug/asof', import.meta.url))
if (!existsSync(binary)) fail(`No program at ${binary}: run 'cargo build -p asof'.`)

console.log('Starting three nodes.')
const { nodes } = await startCluster(binary)
// KafkaJS logs every refusal as an error, and here they are expected.
const kafka = new kafkajs.Kafka({ brokers: [...nodes.keys()], logLevel: kafkajs.logLevel.NOTHING })
const admin = kafka.admin()
await admin.connect()
const configEntries = [{ name: 'condition.headers', value: 'true' }]
await admin.createTopics({ topics: [{ topic: TOPIC, numPartitions: 1, configEntries }] })

const opening = Array.from({ length: TELLERS }, () => new Account(kafka, TOPIC).open())
const tellers = await Promise.all(opening)
const [first] = tellers
await first.deposit(DEPOSIT)

console.log(`${TELLERS} tellers try ${WITHDRAWALS_EACH} times each for ${AMOUNT} of ${DEPOSIT}.`)
let paid = 0
await Promise.all(
  tellers.map(async (teller) => {
    for (let i = 0; i < WITHDRAWALS_EACH; i++) if (await teller.withdraw(AMOUNT)) paid++
  }),
)
const conflicts = tellers.reduce((sum, teller) => sum + teller.conflicts, 0)
console.log(`${paid} withdrawals were paid; ${conflicts} stale ones were decided again.`)
assert.equal(paid, Math.floor(DEPOSIT / AMOUNT))
assert.ok(conflicts > 0, 'the tellers never raced')

console.log('One teller closes the account, and claims it.')
await first.close()
const careless = kafka.producer()
await careless.connect()
const late = [tellers[1].deposit(5), careless.send({ topic: TOPIC, messages: [{ value: '{}' }] })]
const outcomes = await Promise.all(late.map((write) => write.then(() => 'written', refusal)))
assert.deepEqual(outcomes, ['POLICY_VIOLATION', 'POLICY_VIOLATION'])

const auditor = await new Account(kafka, TOPIC).open()
await auditor.catchUp()
assert.deepEqual(
  auditor.events.map(({ type, amount }) => `${type} ${amount}`),
  [`deposited ${DEPOSIT}`, ...Array(paid).fill(`withdrew ${AMOUNT}`), `closed ${DEPOSIT % AMOUNT}`],
)
await Promise.all([admin, careless, auditor, ...tellers].map((it) => it.disconnect()))
console.log('The account was never overdrawn.')
process.exit(0)
