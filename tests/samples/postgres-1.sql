CREATE EXTENSION IF NOT EXISTS vector WITH SCHEMA public;
CREATE TEXT SEARCH DICTIONARY public.treadle_stems (
    TEMPLATE = pg_catalog.snowball,
    language = 'english' );
CREATE TEXT SEARCH CONFIGURATION public.treadle_words (
    PARSER = pg_catalog."default" );
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR asciiword WITH public.treadle_stems;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR word WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR numword WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR email WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR url WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR host WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR sfloat WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR version WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR hword_numpart WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR hword_part WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR hword_asciipart WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR numhword WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR asciihword WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR hword WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR url_path WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR file WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR "float" WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR "int" WITH simple;
ALTER TEXT SEARCH CONFIGURATION public.treadle_words
    ADD MAPPING FOR uint WITH simple;
CREATE TABLE public.treadle_batches (
    run bigint NOT NULL,
    seq bigint NOT NULL,
    events bytea NOT NULL
);
CREATE TABLE public.treadle_embedders (
    id bigint NOT NULL,
    name bytea NOT NULL,
    probe bytea NOT NULL
);
CREATE TABLE public.treadle_facts (
    scope bytea NOT NULL,
    key bytea NOT NULL,
    value bytea NOT NULL,
    run bytea,
    at double precision NOT NULL
);
CREATE TABLE public.treadle_formats (
    name text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE public.treadle_items (
    id bigint NOT NULL,
    scope bytea NOT NULL,
    digest bytea NOT NULL,
    kind bytea NOT NULL,
    run bytea,
    at double precision NOT NULL,
    text bytea NOT NULL
);
CREATE SEQUENCE public.treadle_items_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.treadle_items_id_seq OWNED BY public.treadle_items.id;
CREATE TABLE public.treadle_leases (
    epoch bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    process bytea NOT NULL,
    expires double precision NOT NULL,
    cancel integer NOT NULL
);
CREATE TABLE public.treadle_notes (
    id bigint NOT NULL,
    scope bytea NOT NULL,
    item bigint,
    text bytea NOT NULL
);
CREATE SEQUENCE public.treadle_notes_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.treadle_notes_id_seq OWNED BY public.treadle_notes.id;
CREATE TABLE public.treadle_passages (
    id bigint NOT NULL,
    scope bytea NOT NULL,
    item bigint NOT NULL,
    text bytea NOT NULL,
    words tsvector
);
CREATE SEQUENCE public.treadle_passages_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.treadle_passages_id_seq OWNED BY public.treadle_passages.id;
CREATE TABLE public.treadle_progress (
    digest bytea NOT NULL,
    seq bigint NOT NULL
);
CREATE TABLE public.treadle_runs (
    number bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    agent text NOT NULL,
    task text NOT NULL,
    created double precision NOT NULL,
    updated double precision NOT NULL,
    seq bigint NOT NULL,
    status text NOT NULL,
    standing bytea NOT NULL
);
ALTER TABLE public.treadle_runs ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.treadle_runs_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.treadle_vectors (
    scope bytea NOT NULL,
    embedder bigint NOT NULL,
    passage bigint NOT NULL,
    vector public.vector NOT NULL
);
ALTER TABLE ONLY public.treadle_items ALTER COLUMN id SET DEFAULT nextval('public.treadle_items_id_seq'::regclass);
ALTER TABLE ONLY public.treadle_notes ALTER COLUMN id SET DEFAULT nextval('public.treadle_notes_id_seq'::regclass);
ALTER TABLE ONLY public.treadle_passages ALTER COLUMN id SET DEFAULT nextval('public.treadle_passages_id_seq'::regclass);
INSERT INTO public.treadle_batches VALUES (1, 69, '\x1f8b0800000000000403ed5bdb6ee4c611fd950663200920cb43ce0ce71218c12676bc1b2c6263d78861ac04b935ecd1d0cb21695e5656847dc94fe425c85b5e027f551e8c7c464e55f3dabc6846d2269bc07a1a916c76ddeb5475f1d5ad95ddc4ca5a5b6926934c79d68995c9f4b5b5beb59228a01b79aa12baaabecff0df0bb5cd434f4489a712b138c50d7f2faf546aad5fdd5a9ecc249ef1fff89bcf5f5c7ffcb1f5f6fced8985bb21ad4cf3388e920c2b027fef6758718b4d558c1fce8995aa4d147af83d9d4cb059f45a85f827cc83e0041478d67a8e57456f5492f81eed56afc5f59d9f665172c334f452fd540541746abd3da9b892698a45129455ac3d8daec54686e299d8a920fe35a83fb1f68a388290fccd6b052e6c07dba5ea3bfc02677461b15a3a33dbb19dd3993d3fb15420e314625c4f4e27b45d21dd447d972b704bf2dd479e0a48209bc48f69ff4441c46f68d1ade587719e5d94fcbb93d9146ce759f3e2d25e41602c146cb25a4c9c050927f5ff0475e9157e986649bec9fc88a4687d1de542264a4891eea2f8e7a92874215837a4c42c8a023c091d86724f5a0fa2e8751ee30ea4cd74e255b8fc1c97451e0b88894d80d6c632c19a4c25ac16e9793eed2b832f92285649e693bab63248151e6d5cbab5f80d2c5d6d827e98a92b18db5b704302f31392c9abe23968a3106674f9adda64f458456ec266d921b7b0d6f78dda4da092d71d629f4a389614e47e228b44b683c2c877043f7e02997be24a6502be83dfe9b54abad26f4bc81478e9d995cb277e78d5a1e34b6c7cbd83f33329a782fed784a44aa5228cb21d9609058dc2a50c5df11650d5881934f5b691e9cee7f8d2b6b36159e805ff4fd280b4aefdd08bae114d26f4574418e7ee0833b11b31466699dac7d9c556fa01079a22e8707c7d8d1d28e650a0a1708e401a25b840cad517859f8acb3cbd21a3daec6472f5e080446112e1ab132617ed3039414cfd6f054a0ee5b30e8dee62d5a2d171672d1ae3c02f241c07483ba01ef1f36223832288fa246bfaf7c28634cd900ad9e67b3836c7cb22082ede52bac953385a370dd8f3398cc148037364a03209204dace088c882f145a264cab1ba4113c553ba4aee5e04f1ad9fa419e93a9499ff86374da33cd950f0af32934ee8c80aa97f85e7f284ee6e9c20a4d48e0d2b0b83085994c88086badda52149e4aa4adb2ca21a79f0bfe3b2e35ddc7beca242af50599a0719c9b8400a24263279d2567bef02f27caeb1ce1ab11918200bd489984ec43ffffc83f8f12f7ffff1af3ffceb1f7f3bcbc96fb5349be99374425e008bef8805226b800567d110cb3dd182bd9c22761866d2460b4b77b66a8085a90323620aa1a50e856d38635078b80b38b50b9489afe5013a2b595fed24725b5a424be0af318f701d1881c12a3949ed11f325333ae4124deb05f32c0438fd314218b7de1eb679131b3aba7397665caffda3ccdfbd18b72b3fec5360ef52ee5de4cd32623c0b4b8865b623c0c58faf993dc73aef2117b26fd96e93dc441d6e1ad3da34ae133f53177120435cebb38fcf2219ac85c9e5597816560005c89681ecfa2cfc451885ea97da8606c362e99e360ce751781fb788216eb55920533e0a0d079acbfdc4599b544b5f1dbb42bad42e6523ccf5b205d053695c9bdaf41ea676afaaca76282919c1c38893f3c98a427af107fb2eea2bbdb6a7be22cb15d751f25a6ca384ea230d99338a6a3b5918e6a97809e7c818db5fc19e054a9e48e0ee565d03d7ab3d907d2aaefd20105e742a3e959b1d87c490405ab0fd10357226fd507958585578bf12df844a79e9372240498b9d00e97c0f8174ab7ff26b01e85325506922f9a5d84aecf334c34bd5a978c60f30a15e44f05ed0eb84a2cd81f551e72739d8d154a728f544e6efb1ee89e7e169269b79267d526140fb6f7d14806595423efa193086b801c068dd226e7ffff2f33f0819c05d4fc45e661b2e2e506214775e6e766a2fe1d1b767d6079edaa667d65ae037515dfcacabcae282ef153fa8d0a19f67804654eb9ca105807f288e164fecfdf0b90aafb21dfd6ff3cdfe352ce26211c8909023fdf7ea9cd6b0ea8a9b437b56af9549226f40099352d6b9fc2ebc0894d714f2bb331f90836e973cb789d4c570f9baae2848b905654d2a3f40c5ac5ffab38f58ac1f698132517bf93dfdc7eb9c497bbf51eaf52293ec2fe01a055b95102ab211ed7bab1f6aa6bcc3c0d1cd51babf05cbaac4f48afe61533ab3eca65e4817652784f13b3a61d0c0f95b303300e11d1bf9d508390e58acf0ca64b1401b0771a6c2d424019d1a906e1f220a6a17b5d275136b96b8186923cb5191581e3c117c14e0f7c1f2d03ce3bddf525552720440fc208e902c5b1c2d1be89922314224f6624d72578b813dd56205d834b5873bece078f89c60a7963bb2442f9578c04470ab318a18169482d631f8ce0284c0c263e9a02840eb848b3058b008c8fb282c3e54e8a0070648e525920dd7a9951a10810ea7d1a8599a7671203025a3f970fa61a37027de2ee83254721c32fd24125118dc2025229da14f9a5152f6b3b530ed8f52e413eee921fb673bf4df906f912e915875bb5d78be8754bde58be852539a46b6f6b31371a9aefc50e756dd16d4aff8dd9367cf3ffd647d2004a642f0604330e0ffb209ff0721f0b85cd9e11ce791887830067e2f145783eda60576b0b653d570ce500d01b19636bcaef4d017c5c6347bdfaec40a258091f90cb0edcc267553c2a6e77b2181335c4b3c0a7b4398e019f725caee0f75790692fcbcdb7ea1245ee7783aa941e8ad523c71a42d1f8ff5badfc19a43ae6a66c4e5b49111cbd43390e3bbfc55499b335049e3300c3950fc6334d22b1e92b5eb0452009832cfa252a01aaa565f9d588650489f678cd17e647eaf3cb0caf0268955cfb8126c95b19d6340c918d1f7746767822073973b374f247981e7e38c185d57cb956abe756db958487b7b395fc299fa7dfd7060d23e4e70a8ed573598fb72be06fa4557b76d1ac39e0d491a4cdbd8b7f6eca96d7836e867cfa6966caf67778d6c8c913b5c78809b5e3f9e1e9eeac7283ad2e8f971ea89b6bbeaa6fc0ba8aa1b9608955a86c00506e03629731b4ae70c5934fb8bb3103d68004d24118ec860877424ae5b206810a38d71bde6be053d87360ae613c4357a13383541fb01c0ebb7381da066c73ec2313af7184f45ddd2b8846db7fb1a5bec5383b89d7c83e6c665e2ab2dc0209de302b0519b847c904eb9a97fb2d7679aa9bcd10b11b3f2107d143f250a20382d0a789f290a2a2d9bb17fd514c6060ccb4d31d9a14dff139cc2c7d8742aa2c0137b95d2a953ca5bd010081fdaa5f97e2f69a4c27af5a94c70dc95089621cf11046a0b249b67a724200f274ed455e2d98954c9046d239216f8f3d13ad21da7d3f38a01a4bca318b8679c5a4c96d8c9f0d936ee58ad5c4c9b547f75934faf653573f5681ee0b5cfaa4b2cffbe4d19fc3413a127527e9a8968cee7fcaf49a311611042da9ef702d107e785686373d4e1c63326c604a518aab4e191b8c3c18b9cb90846884c28ae29bc631a2ac914b5d3f92519dad1982ea340d89e691a971967366a3055a843379b3be47ed5e8c19f8ae70a59813af1885134efd3089d65d0d4a08f78bbfbe55f043818d09ce365c81bde09651919de2030f3a40ea2e1769bd2145b45683971650af64be4269a01a1c491307194180465351af9e193599d8e50b71c19cd87aaac97a05a266b92480bae0f62327bd1576f3551d96c3e6ba3b229c8d574a396e9d0ed1869b4d9261dcd42719ec4385e41b2cc74f3140a1c98e8eb19e46827a5a5339957296942033ec5c913adac60f4f6d2f51cf772e149653bd2a566a1e60bec1fc5174e9428791bd32c1a277cad41c140b14b95ad915e6d80931a12dbae51ed4e419ca61268fa282ad1ed620a8b445c48b9409205997a56e5d68a239cb041171880541580ec9eec2fe8d0b7859a9aeaeec06dc6849032c211f5b13123c3a3ab159c1db65e2d23b20d926a2181597708609c200a097b9641a7ff430305f71e9fb531a5aa9532038a349542c5e6a08c5289a04723b28c1f1b0dedf6c430236d80da2bea8512d2d63897a2a646d2382945e802c6c6e1a61fe6c0d7883ed4a7e7780330ac80b9a9174ae7f8c0ad34c76b5d1234d542a964ea1cc9c008347686a031059077058d69d6f7280d8c06a5e1188489e1aeefb6a3d06a355beabe224f15eb15ecbbb31efc3e6a267d25f8d0b4dc1cba2c7cbc42afad8e3b9fb6619e6a743668d1330635832557a169b6d4fdc6436683885fcd3864666a874ae9867f347b6e3246adf94606a88eea2105327a72947aceec088e4b3a7a52d7081d9d48164bf82739aee6aa27618cbced3f10867a72c31ca21f10b3a736806cc44e05c3f42f12acd601ee72322882062024cd5e6bee7bf2c2c866bc457db6d0b3a369bcbc0bc114d372e6ed4e7bd372f8b5a5da48e0078c2b12b7ddc68af621dd3d685356067d1a223549730da39e3cb49d008dbeb39849a8a8c300ae35cd65d2ccec4d773ce64b8c25a55903ef183173b902dc04affa430c5ea0f5df13d78db1d8297d5852c1f2be90a92159a3cfd754ee104473175da25b7dcbd9d440c873d0aa89ee89f31da25b66bb53f846863c31c6c735b5d3e9b7f504cf85616776d3ce4afb1f38b21890432fd62257334d6474ef771ae4e416af473d47f0b414754f0c5e1af1c16edaf081c8eb49f5a1d6b2c64c0538d35ae989b54b10d3749ed6c6f7414c0c4fdf15649af704f0510eeee9feb6bb825c46dd7fe9da6e0332e9152c66b727fedf4164b7481e824c2e1cae88edf5c7342dcc548cbcbc687eb9470631365e3d85f919dcb6a6ab274b382b6aa081ef0d70af10347d91569839e515d30f97b0c096b5350736c6d36d2fe35ade3d396174a33aa56b5955df06b42b998e04c14f39605d7dc7d429cfeae37917b1b53a0ad20bf4e4ab6b9d1f299a7b9ab17327f0c7c78c4de0cf0b3a8d709d7a6078663b8ebf0d7d3ffae09068efc1a28bbcf60025e0339bd1343de4a68bda4d2be9b5bcb4a86c96a36e892c6a7865abae99ccd1133bd82fcbc2c6c55b0f978831e836759a5f461d58f41c218c3276201e3d128d1d64d12e885cc4f947da89e3176685f1ad5d5f8542014cc7ab9e343c2ae6bb58e8498a3def3bff37390f5cedfd3d0000');
INSERT INTO public.treadle_embedders VALUES (3732345945562927295, '\x746f706963616c', '\x5b312e302c20302e302c20302e302c20302e302c20302e305d');
INSERT INTO public.treadle_facts VALUES ('\x616e6e', '\x706574', '\x7b226e616d65223a2022546f6d227d', NULL, 1798266659.263882);
INSERT INTO public.treadle_formats VALUES ('journal', 1);
INSERT INTO public.treadle_formats VALUES ('memory', 1);
INSERT INTO public.treadle_items VALUES (1, '\x616e6e', '\x3066613162346362363830613832653364303738323234633230306166313732', '\x6164646564', NULL, 1798266659.3121703, '\x5468652063617420736c656570732e');
INSERT INTO public.treadle_items VALUES (2, '\x616e6e', '\x6234346263633438356434313632653361313665613265356565366162313531', '\x6164646564', NULL, 1798266659.31492, '\x5468652062696c6c20697320706169642e');
INSERT INTO public.treadle_notes VALUES (1, '\x616e6e', NULL, '\x416e6e206c696b65732073686f727420616e73776572732e');
INSERT INTO public.treadle_passages VALUES (1, '\x616e6e', 1, '\x5468652063617420736c656570732e', '''cat'' ''sleep'' ''the''');
INSERT INTO public.treadle_passages VALUES (2, '\x616e6e', 2, '\x5468652062696c6c20697320706169642e', '''bill'' ''is'' ''paid'' ''the''');
INSERT INTO public.treadle_runs OVERRIDING SYSTEM VALUE VALUES (1, 'sample', 'support', 'Refund order 7.', 1798266659.239689, 1798266659.23969, 69, 'paused', '\x7b22737461747573223a22706175736564222c22726561736f6e223a6e756c6c2c227573616765223a7b227374657073223a31312c22696e7075745f746f6b656e73223a31343835362c226f75747075745f746f6b656e73223a383534372c22757364223a302e31323236313030303030303030303030327d2c2270656e64696e67223a5b7b226964223a2263616c6c5f37222c226e616d65223a22726566756e64222c22617267756d656e7473223a7b226f72646572223a387d7d5d7d');
INSERT INTO public.treadle_vectors VALUES ('\x616e6e', 3732345945562927295, 1, '[0.009999501,0.99995005,0,0,0]');
INSERT INTO public.treadle_vectors VALUES ('\x616e6e', 3732345945562927295, 2, '[0.009999501,0,0,0.99995005,0]');
SELECT pg_catalog.setval('public.treadle_items_id_seq', 2, true);
SELECT pg_catalog.setval('public.treadle_notes_id_seq', 1, true);
SELECT pg_catalog.setval('public.treadle_passages_id_seq', 2, true);
SELECT pg_catalog.setval('public.treadle_runs_number_seq', 1, true);
ALTER TABLE ONLY public.treadle_batches
    ADD CONSTRAINT treadle_batches_pkey PRIMARY KEY (run, seq);
ALTER TABLE ONLY public.treadle_embedders
    ADD CONSTRAINT treadle_embedders_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.treadle_facts
    ADD CONSTRAINT treadle_facts_pkey PRIMARY KEY (scope, key);
ALTER TABLE ONLY public.treadle_formats
    ADD CONSTRAINT treadle_formats_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.treadle_items
    ADD CONSTRAINT treadle_items_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.treadle_items
    ADD CONSTRAINT treadle_items_scope_digest_key UNIQUE (scope, digest);
ALTER TABLE ONLY public.treadle_leases
    ADD CONSTRAINT treadle_leases_id_key UNIQUE (id);
ALTER TABLE ONLY public.treadle_leases
    ADD CONSTRAINT treadle_leases_pkey PRIMARY KEY (epoch);
ALTER TABLE ONLY public.treadle_notes
    ADD CONSTRAINT treadle_notes_item_key UNIQUE (item);
ALTER TABLE ONLY public.treadle_notes
    ADD CONSTRAINT treadle_notes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.treadle_passages
    ADD CONSTRAINT treadle_passages_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.treadle_progress
    ADD CONSTRAINT treadle_progress_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.treadle_runs
    ADD CONSTRAINT treadle_runs_id_key UNIQUE (id);
ALTER TABLE ONLY public.treadle_runs
    ADD CONSTRAINT treadle_runs_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.treadle_vectors
    ADD CONSTRAINT treadle_vectors_passage_embedder_key UNIQUE (passage, embedder);
CREATE INDEX treadle_items_scope ON public.treadle_items USING btree (scope, id);
CREATE INDEX treadle_notes_scope ON public.treadle_notes USING btree (scope, id);
CREATE INDEX treadle_passages_item ON public.treadle_passages USING btree (item);
CREATE INDEX treadle_passages_scope ON public.treadle_passages USING btree (scope, id);
CREATE INDEX treadle_passages_words ON public.treadle_passages USING gin (words);
CREATE INDEX treadle_runs_by_status ON public.treadle_runs USING btree (status, number);
CREATE INDEX treadle_vectors_scope ON public.treadle_vectors USING btree (scope, embedder, passage);
ALTER TABLE ONLY public.treadle_notes
    ADD CONSTRAINT treadle_notes_item_fkey FOREIGN KEY (item) REFERENCES public.treadle_items(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.treadle_passages
    ADD CONSTRAINT treadle_passages_item_fkey FOREIGN KEY (item) REFERENCES public.treadle_items(id) ON DELETE CASCADE;
ALTER TABLE ONLY public.treadle_vectors
    ADD CONSTRAINT treadle_vectors_passage_fkey FOREIGN KEY (passage) REFERENCES public.treadle_passages(id) ON DELETE CASCADE;
