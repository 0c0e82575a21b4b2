// The cluster as this node sees it: a verdict, charts, the map, the nodes, and what needs attention.

import { get, keepFresh } from './api.js'
import { charts, record } from './chart.js'
import { badge, card, empty, fill, h, link, showing, table } from './dom.js'
import { count, whole } from './format.js'
import { CONDITIONS, isInternal, partitionMap } from './map.js'
import { replicaBadge } from './topics.js'

/**
 * @typedef {import('./map.js').Condition} Condition
 * @typedef {{id: number, address: string, up: boolean, replicas: number, leaders: number, repaired: number}} Member
 * @typedef {{topic: string, partition: number, condition: Condition, leader: number | null, replicas: import('./topics.js').Replica[]}} Troubled
 * @typedef {{cluster: string, nodes: (Member & import('./chart.js').Source)[], metadata: Condition, topics: import('./map.js').Mapped[], troubled: Troubled[]}} Cluster
 * @typedef {Record<Condition, number>} Tally
 */

/** @param {Cluster} cluster */
function tally({ topics }) {
  const counts = { F: 0, R: 0, U: 0, W: 0 }
  for (const { conditions } of topics) {
    for (const condition of conditions) counts[/** @type {Condition} */ (condition)]++
  }
  return counts
}

/**
 * @param {Cluster} cluster
 * @param {Tally} counts
 * @returns {[condition: Condition, headline: string, advice: string]}
 */
function judge({ cluster, nodes, metadata }, counts) {
  const down = nodes.filter((node) => !node.up).length
  const up = `${nodes.length - down} of ${count(nodes.length, 'node')} up.`
  const some = (/** @type {number} */ n) => `${count(n, 'partition')} ${n === 1 ? 'is' : 'are'}`
  if (!cluster) return ['F', 'The cluster has not formed', 'Every node in --peers must start once.']
  if (counts.F) {
    return [
      'F',
      `${some(counts.F)} frozen`,
      `${up} A frozen partition refuses writes until a majority of its replicas is back.`,
    ]
  }
  if (metadata === 'F')
    return ['F', 'The metadata is frozen', `${up} Topics, schemas and users cannot be changed.`]
  if (counts.R)
    return [
      'R',
      `${some(counts.R)} being repaired`,
      `${up} Damaged entries are fetched from peers.`,
    ]
  if (counts.U) return ['U', `${some(counts.U)} short of a replica`, `${up} Writes go on.`]
  if (down || metadata !== 'W') return ['U', 'A node is down or catching up', `${up} Writes go on.`]
  return ['W', 'All is well', `${up} Every replica is caught up and voting.`]
}

/** @param {ReturnType<typeof judge>} verdict */
function drawVerdict([condition, headline, advice]) {
  return h(
    'div',
    `verdict ${CONDITIONS[condition]}`,
    h('h1', '', headline),
    h('p', 'muted', advice),
  )
}

/** @param {Tally} counts */
function drawLegend(counts) {
  return Object.entries(CONDITIONS).map(([condition, name]) => {
    const n = counts[/** @type {Condition} */ (condition)]
    return h('span', `key ${name} ${n ? '' : 'muted'}`, `${whole(n)} ${name}`)
  })
}

/** @param {Member[]} nodes */
function drawNodes(nodes) {
  const rows = nodes.map((it) => [
    it.id,
    it.up ? badge('healthy', 'up') : badge('down', 'down'),
    h('code', '', it.address),
    whole(it.leaders),
    whole(it.replicas),
    it.up && whole(it.repaired),
  ])
  return card(
    'Nodes',
    table(['Node', 'State', 'Address', '#Leads', '#Replicas', '#Entries repaired'], rows),
  )
}

/** @param {Troubled[]} troubled */
function drawTroubled(troubled) {
  const rows = troubled.map(({ topic, partition, condition, leader, replicas }) => {
    const name = topic ? `${topic}/${partition}` : '(metadata)'
    return [
      isInternal(topic) ? name : link('topic', { topic, partition }, name),
      badge(CONDITIONS[condition], CONDITIONS[condition]),
      replicas.map((it) =>
        replicaBadge(isInternal(topic) ? { ...it, end: undefined } : it, leader),
      ),
    ]
  })
  return (
    rows.length > 0 &&
    card('Needs attention, the worst first', table(['Partition', 'State', 'Replicas'], rows))
  )
}

/** @param {import('./api.js').Visit} visit */
export function clusterPage({ main, signal }) {
  const [verdict, plots, nodes, troubled] = [
    h('div', { role: 'status' }),
    h('div', 'pair'),
    h('div'),
    h('div'),
  ]
  const [legend, pointed, blocks] = [h('span', 'legend'), h('span', 'pointed'), h('div', 'map')]
  const map = card(['Partitions', legend, pointed], blocks)
  const showVerdict = showing(verdict, drawVerdict)
  const showLegend = showing(legend, drawLegend)
  const showNodes = showing(nodes, drawNodes)
  const showTroubled = showing(troubled, drawTroubled)
  const showMap = showing(
    blocks,
    (/** @type {{topics: Cluster['topics'], width: number, dark: boolean}} */ it) =>
      it.topics.length
        ? partitionMap(it.topics, it.width, pointed)
        : empty('There are no topics yet.', 'asof topic create events'),
  )
  keepFresh(main, signal, async () => {
    /** @type {Cluster} */
    const cluster = await get('console/api/cluster', {}, signal)
    const counts = tally(cluster)
    if (!map.isConnected) main.append(verdict, plots, map, nodes, troubled)
    record(cluster.nodes)
    fill(plots, charts())
    showVerdict(judge(cluster, counts))
    showLegend(counts)
    const dark = matchMedia('(prefers-color-scheme: dark)').matches
    showMap({ topics: cluster.topics, width: blocks.clientWidth, dark })
    showNodes(cluster.nodes.map((node) => ({ ...node, activity: null })))
    showTroubled(cluster.troubled)
  })
}
