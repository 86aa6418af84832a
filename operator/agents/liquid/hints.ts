// The Liquid spelling of Jinja and Python constructs. A hint holds names, but no other text of the template.

function indexByWord(entries: Record<string, string>): Map<string, string> {
  return new Map(Object.entries(entries).flatMap(([words, hint]) => words.split(' ').map((word) => [word, hint])));
}

/** By the name of a Jinja filter, or of a Python function or method. */
const FUNCTION_SPELLINGS = indexByWord({
  upper: '{{ text | upcase }}',
  'lower casefold': '{{ text | downcase }}',
  capitalize: '{{ text | capitalize }}',
  title: '{% assign words = text | split: " " %}{% for word in words %}{{ word | capitalize }} {% endfor %}',
  'trim strip': '{{ text | strip }}',
  'len length count': '{{ items | size }}, or items.size in a condition',
  wordcount: '{{ text | number_of_words }}',
  'tojson to_json dumps pprint repr': '{{ value | json }}',
  'safe str string list': '{{ value }}',
  e: '{{ text | escape }}',
  urlencode: '{{ text | url_encode }}',
  striptags: '{{ text | strip_html }}',
  'd default get': '{{ meta.author | default: "unknown" }}',
  int: '{{ number | floor }}',
  float: '{{ number | plus: 0 }}',
  'round format': '{{ number | round: 2 }}',
  truncate: '{{ text | truncate: 100 }}',
  replace: '{{ text | replace: "old", "new" }}',
  'split splitlines': '{{ text | split: "," }}',
  join: '{{ items | join: ", " }}',
  map: '{{ items | map: "field" }}',
  'select selectattr': '{{ items | where: "field", "value" }}',
  rejectattr: '{{ items | reject: "field", "value" }}',
  groupby: '{{ items | group_by: "field" }}',
  'unique set': '{{ items | uniq }}',
  sorted: '{{ items | sort }}',
  reversed: '{{ items | reverse }}',
  min: '{{ items | sort | first }}',
  max: '{{ items | sort | last }}',
  random: '{{ items | sample }}',
  indent: '{{ text | replace: "\\n", "\\n  " }}',
  strftime: '{{ day | date: "%Y-%m-%d" }}',
  startswith: '(text | slice: 0, 3) == "abc"',
  endswith: '(text | slice: -3, 3) == "abc"',
  range: '{% for i in (0..9) %}, which includes both bounds',
  enumerate: '{% for item in items %}{{ forloop.index0 }}{% endfor %}',
  'items keys values dictsort': '{% for pair in object %}{{ pair[0] }}: {{ pair[1] }}{% endfor %}',
});

const TAG_SPELLINGS = indexByWord({
  'elif elseif': '{% elsif condition %}',
  'set with let': '{% assign name = value %}, or {% capture name %}text{% endcapture %}',
  'macro call filter': '{% capture name %}text{% endcapture %}{{ name }}',
  end: '{% endif %} or {% endfor %}',
});

export const CONSTANT_SPELLINGS = indexByWord({ 'None none undefined': 'nil', True: 'true', False: 'false' });

export const LOOP_FIELD_SPELLINGS = new Map(
  Object.entries({
    index: 'index',
    index0: 'index0',
    revindex: 'rindex',
    revindex0: 'rindex0',
    first: 'first',
    last: 'last',
    length: 'length',
  }),
);

export const HINTS = {
  arithmetic:
    'Liquid has no arithmetic operators. Write {{ a | plus: b }}, or use minus, times, divided_by or modulo. In a condition, write (a | plus: b) > 1.',
  column: 'For a column name with spaces or punctuation, write {{ ["First name"] }} or {{ row["First name"] }}.',
  list: 'Liquid has no list literals. Write x == "a" or x == "b", or ("a,b" | split: ",") contains x.',
  slice: 'Liquid has no slices. Write {{ text | slice: 0, 100 }}, with a start and a length.',
  valueOperator:
    '"or" and "and" do not select a value to print. Write {{ text | default: "none" }}. To print a Boolean, write {{ a == true or b == true }}.',
  precedence: '"and" before "or" is ambiguous. Write (a and b) or c, or a and (b or c).',
  chainedComparison: 'Comparisons cannot be chained. Write 1 < x and x < 5.',
  filterPrecedence:
    'A filter applies to the whole expression before it. Put it in parentheses with its operand: a == (b | downcase), or (items | size) > 0.',
  comment:
    '{# #} is not a Liquid comment. Write {% comment %}text{% endcomment %}, or put it inside {% raw %}{% endraw %} to send it.',
  loopClause:
    'A loop takes only limit:, offset: and reversed. Write {% for x in (items | sort) %} for a filter, and {% if %} inside the loop for a condition.',
};

/** By the text at which an expression stops being Liquid. The first match wins. */
const OPERATOR_HINTS: [RegExp, string][] = [
  [/^not\s+in\b/, 'Liquid has no "not in". Write not (items contains x).'],
  [/^not\s+contains\b/, '"not" goes before a comparison. Write not (text contains x).'],
  [/^in\s*[[(]/, HINTS.list],
  [/^in\b/, 'Liquid has no "in". Write items contains x.'],
  [/^is\b/, 'Liquid has no "is" tests. Write x == nil or x != nil, or x == blank to include empty text.'],
  [/^(if\b|\?\s)/, 'Liquid has no inline if. Write {% if condition %}a{% else %}b{% endif %}.'],
  [/^for\b/, 'Liquid has no comprehensions. Write {{ items | map: "field" }}, or a {% for %} loop.'],
  [/^(&&|AND\b|&\s)/, 'Write a and b.'],
  [/^(\|\||\?\?|OR\b)/, 'Write a or b in a condition, and {{ text | default: "none" }} for a value.'],
  [/^(!(?!=|r$)|NOT\b)/, 'Write not x.'],
  [/^(=|<>|!==)/, 'Compare with == or !=. A filter takes its arguments by position: {{ text | truncate: 100 }}.'],
  [/^~/, 'Liquid has no "~". Write {{ a }}{{ b }}, or {{ a | append: b }}.'],
  [/^[-+*/%]/, `${HINTS.arithmetic} Join text with {{ a | append: b }}.`],
  [/^[:!]/, 'Write a JSON example with single braces, {"key": "value"}, and a number format as {{ x | round: 2 }}.'],
  [/^[#>]/, 'Write {% if x %}, {% for x in items %} and {% comment %} for blocks.'],
  [/^[{$]/, 'Inside {{ }}, {% %} or a condition, write a name without braces or "$".'],
  [/^,/, 'Write one value in each {{ }}.'],
  [/^["']/, 'Liquid has no string prefixes or adjacent strings. Write {{ "a" | append: b }}.'],
];

export function getOperatorHint(remainingText: string): string | undefined {
  return OPERATOR_HINTS.find(([pattern]) => pattern.test(remainingText))?.[1];
}

export function getCallHint(name: string, isFilter: boolean): string {
  const spelling = FUNCTION_SPELLINGS.get(name) ?? (isFilter ? `{{ value | ${name}: argument }}` : undefined);
  const cause = `Liquid has no calls with parentheses, such as ${name}().`;
  return spelling
    ? `${cause} Write ${spelling}, with your own values.`
    : `${cause} Use a filter or a SQL step. ${HINTS.column}`;
}

export function getFilterHint(name: string): string {
  const spelling = FUNCTION_SPELLINGS.get(name);
  return `Liquid has no filter "${name}". ${spelling ? `Write ${spelling}.` : 'See https://liquidjs.com/filters/overview.html.'}`;
}

export function getTagHint(name: string): string | undefined {
  const spelling = TAG_SPELLINGS.get(name);
  return spelling && `Liquid has no tag "${name}". Write ${spelling}.`;
}

/** How a template reads the column `name`, or that field of `parent`, whatever characters the name has. */
export function formatColumnReference(name: string, parent: string = ''): string {
  return `{{ ${parent}[${JSON.stringify(name)}] }}`;
}
